"""What `run` hands down, through the environment, to every process below it."""

import _socket
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache

from itwin_profile.common.machine import announce_on_machine, announced
from itwin_profile.common.ranks import JobIdentity

_VARIABLE = "_ITWIN_PROFILE_LAUNCH"


@dataclass(frozen=True)
class Launch:
    """One use of `run`. All that it starts belongs to `job`."""

    job: JobIdentity
    key: str  # tells it from other launches of the same job

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> "Launch | None":
        if _VARIABLE not in env:
            return None
        values = json.loads(env[_VARIABLE])
        return cls(JobIdentity(**values["job"]), values["key"])

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}


@cache
def announce_measured(launch_key: str, pid: int) -> _socket.socket:
    """Tell the launchers above that this process measures itself. Like its GPU context, that lasts until exit."""
    return announce_on_machine(launch_key, str(pid))


def measured_pids(launch_key: str) -> set[int]:
    return {int(word) for word in announced(launch_key) if word.isdecimal()}
