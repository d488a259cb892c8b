"""What a launch tells the processes that run the script, through their environment."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from itwin_profile.settings import variable_of

WORKER_MODULE = "itwin_profile.launch.worker"
_VARIABLE = "_ITWIN_PROFILE_PLAN"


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

    @classmethod
    def from_environment(cls) -> "LaunchConfig":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


def settings_as_environment(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        variable_of(name): ",".join(value) if isinstance(value, list | tuple) else str(value)
        for name, value in settings.items()
        if value is not None
    }
