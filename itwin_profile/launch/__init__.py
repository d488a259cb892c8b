"""Measures unmodified scripts and commands, on one node or many."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from itwin_profile.launch.nodes import Node
    from itwin_profile.launch.runner import NodeRunner
    from itwin_profile.launch.trainer_script import ScriptError, TrainerScript

__all__ = ["Node", "NodeRunner", "ScriptError", "TrainerScript"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, since every Python process below `run` imports this package as it starts."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Node": "nodes", "NodeRunner": "runner"}.get(name, "trainer_script")
    return getattr(import_module(f"{__name__}.{module}"), name)
