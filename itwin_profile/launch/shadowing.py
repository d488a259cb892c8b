"""Lets a script have its own `secrets.py`, although we were first to import the standard one."""

import os
import sys
from contextlib import suppress

# Python loads these before any script, which therefore cannot replace them.
_AT_START_UP = {"abc", "codecs", "encodings", "genericpath", "io", "os", "posixpath", "site", "stat", "zipimport"}


def forget_shadowed(script_folder: str) -> None:
    """Drop the loaded modules that the folder has a namesake of. Our own code keeps those that it has imported."""
    with suppress(OSError):
        folder = os.path.abspath(script_folder)
        names = {name.removesuffix(".py") for name in os.listdir(folder)} & sys.modules.keys()
        for name in names - _AT_START_UP - {"__main__", "itwin_profile", "sitecustomize", *sys.builtin_module_names}:
            own = os.path.join(folder, name)
            is_module = os.path.isfile(f"{own}.py") or os.path.isfile(os.path.join(own, "__init__.py"))
            if is_module and not (getattr(sys.modules[name], "__file__", None) or "").startswith(own):
                for loaded in [module_name for module_name in sys.modules if module_name.partition(".")[0] == name]:
                    del sys.modules[loaded]
