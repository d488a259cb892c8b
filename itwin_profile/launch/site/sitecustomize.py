"""Python runs this at start-up. It gives a rank the same callbacks as the process that launched it."""

import os
import sys
from contextlib import suppress
from importlib import import_module


def _run_hidden_sitecustomize() -> None:
    """The installation may have one of its own, which this one hides."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = this


def _follow_trainers() -> None:
    # Samplers and DataLoader workers inherit the rank's variables, but start with `-c`.
    if os.environ.get("LOCAL_RANK", "0") != "0" and sys.argv[:1] != ["-c"]:
        with suppress(ImportError):  # Some other installation of Python.
            from itwin_profile.launch.config import LaunchConfig
            from itwin_profile.launch.trainers import follow_trainers

            follow_trainers(LaunchConfig.from_environment())


if __name__ == "sitecustomize":
    _run_hidden_sitecustomize()
    _follow_trainers()
