"""Python runs this at start-up, below `run`. It may be any installation, of any age."""

import os
import sys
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


def _enter() -> None:
    try:
        entry = import_module("itwin_profile.launch.entry")
    except Exception:  # We are not installed there, and its GPUs are measured from outside.
        return
    entry.enter()


if __name__ == "sitecustomize":
    _run_hidden_sitecustomize()
    _enter()
