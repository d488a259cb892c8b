"""Measures unmodified scripts, on one node or many."""

from itwin_profile.launch.nodes import Node
from itwin_profile.launch.runner import NodeRunner
from itwin_profile.launch.trainer_script import ScriptError, TrainerScript

__all__ = ["Node", "NodeRunner", "ScriptError", "TrainerScript"]
