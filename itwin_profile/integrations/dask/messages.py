"""What the caller and the ranks say to each other. It all goes through the scheduler, so none waits on a dead peer."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Queue

from itwin_profile.integrations.dask.failures import RankFailure
from itwin_profile.integrations.dask.measuring import MonitorPlan, RankRecording
from itwin_profile.integrations.dask.placement import WorkerFacts

POLL_S = 0.2


@dataclass(frozen=True)
class RankTaskSpec:
    """All that a rank's task is given, besides the work."""

    token: str  # names this launch and its mailboxes
    rank: int
    monitor: MonitorPlan
    stop_timeout_s: float


@dataclass(frozen=True)
class RankReady:
    """The rank has a thread and its imports, and waits for a `RankAssignment`."""

    rank: int
    facts: WorkerFacts


@dataclass(frozen=True)
class Ended:
    """Sent before the rank drops its connections, so that a cause arrives ahead of the errors it causes."""

    rank: int
    failure: RankFailure | None


@dataclass(frozen=True)
class Stop:
    """All ranks have ended, or one has failed."""

    is_failure: bool


@dataclass
class Outcome:
    """What a rank's task returns."""

    pickled_result: bytes | None = None
    recording: RankRecording = field(default_factory=dict)
    is_stuck: bool = False


class MessageQueue:
    """A queue on the scheduler: one rank's, or with no `rank` the caller's."""

    def __init__(self, client: Client, token: str, rank: int | None = None) -> None:
        self._queue: Any = Queue(f"{token}-{'caller' if rank is None else rank}", client)  # type: ignore[no-untyped-call]

    def send(self, *messages: object) -> None:
        if messages:
            self._queue.put(pickle.dumps(messages))

    def take(self) -> list[Any]:
        """Whatever has arrived, without waiting."""
        return [message for batch in self._queue.get(batch=True) for message in pickle.loads(batch)]

    def close(self) -> None:
        self._queue.close()
