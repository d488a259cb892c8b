"""Puts `itwin_profile.pth` into site-packages, for which setup.cfg has no key. All else is there."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self):
        super().run()
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("itwin_profile.pth", folder)


setup(cmdclass={"build_py": BuildWithPth})
