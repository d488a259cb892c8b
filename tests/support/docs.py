"""The manual's pages, and the code in them."""

import re

from tests.support.lab import ROOT

_FOR_CONTRIBUTORS = ("CONTRIBUTING.md", "CHANGELOG.md", "itwin_profile/recording/README.md")
_PATHS = [ROOT / "README.md", *(ROOT / name for name in _FOR_CONTRIBUTORS), *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path: path.read_text() for path in _PATHS}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]
