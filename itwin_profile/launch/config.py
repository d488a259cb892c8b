"""What a launch tells the processes that run the script, through their environment."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

WORKER_MODULE = "itwin_profile.launch.worker"
TRIAL_VARIABLE = "_ITWIN_PROFILE_TRIAL"
_VARIABLE = "_ITWIN_PROFILE_PLAN"
_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")


@dataclass(frozen=True)
class LaunchConfig:
    """How a script is run."""

    is_module: bool = False
    mailbox: str | None = None  # where this node's ranks leave their results
    # Set only where we start torchrun:
    num_nodes: int | None = None
    nproc_per_node: int | None = None
    is_on_one_machine: bool = False
    sanity_serving: bool = False
    name: str | None = None
    command_pid: int | None = None  # the `run` whose child the command is
    # Of the nearest process above that `run` is in:
    launcher_rank: Sequence[int] = (0, 1)  # the rank and world size in its variables
    measured_pid: int | None = None  # unless that is the command's parent
    is_below_rank: bool = False  # whether it had shown that it trains

    @classmethod
    def from_environment(cls) -> "LaunchConfig":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


def entry_environment() -> dict[str, str]:
    """What makes each new Python process enter the launch. An installed `itwin_profile.pth` needs nothing."""
    if any(os.path.exists(os.path.join(folder, "itwin_profile.pth")) for folder in sys.path if "-packages" in folder):
        return {}
    return site_environment()


def site_environment() -> dict[str, str]:
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys([_SITE_FOLDER, *inherited]))}


def settings_as_environment(settings: Mapping[str, Any]) -> dict[str, str]:
    from itwin_profile.settings import variable_of

    return {
        variable_of(name): ",".join(value) if isinstance(value, list | tuple) else str(value)
        for name, value in settings.items()
        if value is not None
    }
