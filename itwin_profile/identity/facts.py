"""`Facts`: what one measured process has recorded about itself."""

from dataclasses import dataclass, field

from itwin_profile.common.ranks import Rank
from itwin_profile.recording.events import CALL, OUTSIDE, Event
from itwin_profile.recording.reader import Stream

FACT_EVENTS = ("device", "device_dropped", "training", "first_steps", "run", "tracker", "command", "failure", "end")

_MIN_OVERLAP_S = 2.0  # A sampler notices its trainer's death up to a second late, and clocks differ.
_ROW_DELAY_S = 10.0  # The rows of a running process may be this far behind it.


@dataclass(frozen=True, eq=False)
class Facts:
    """What one stream says of its process. Times are Unix times."""

    started_at: float
    ended_at: float  # for one that has no end, its last row
    rank: Rank = field(default_factory=Rank)  # as its launcher or its process group gave it
    process: tuple[str, int] = ("", 0)  # host and pid
    subject: str = CALL
    is_outside: bool = False  # whether it was measured from outside, with all its children
    outcome: str | None = None  # returned, raised or killed; None while it runs
    command_outcome: str | None = None
    training_since: float | None = None  # for a process below `run`: when it first showed that it trains
    first_step_at: float | None = None
    gpus: frozenset[str] = frozenset()  # those that it measured
    held_gpus: frozenset[str] = frozenset()  # those of them on which it was seen to hold memory
    run_events: tuple[Event, ...] = ()
    tracker_event: Event | None = None
    launcher: tuple[str, int | None] = ("", None)  # the `process` of the nearest measured script above
    has_unseen_status: bool = False  # whether it left by a `SystemExit` whose status we could not see

    @classmethod
    def of(cls, stream: Stream, ended_at: float | None = None, is_live: bool | None = None) -> "Facts":
        """A sampler gives `ended_at` and `is_live` for its own stream."""
        start, end = stream.start, stream.last("end")
        if ended_at is None:
            ended_at = start.unix_time + (end["elapsed_s"] if end else stream.last_row_s)
        if is_live is None:
            is_live = stream.is_live
        latest = {event["number"]: event for event in stream.events("device", "device_dropped")}
        devices = [event for event in latest.values() if event["event"] == "device"]
        training, command = stream.last("training"), stream.last("command")
        first_marks = [event["marks"][0] for event in stream.events("first_steps") if event["marks"]]
        return cls(
            started_at=start.unix_time,
            ended_at=ended_at,
            rank=start.rank,
            process=(start.host, start.pid),
            subject=start.subject,
            is_outside=start.strategy == OUTSIDE,
            outcome=stream.outcome or (None if is_live else "killed"),
            command_outcome=command["outcome"] if command else None,
            training_since=start.unix_time + training["elapsed_s"] if training else None,
            first_step_at=start.unix_time + first_marks[-1][0] if first_marks else None,
            gpus=frozenset(device["uuid"] for device in devices),
            held_gpus=frozenset(device["uuid"] for device in devices if device.get("confirmed")),
            run_events=tuple(stream.events("run")),
            tracker_event=stream.last("tracker"),
            launcher=(start.host, start.launcher_pid),
            has_unseen_status=stream.outcome == "returned" and stream.last("failure") is not None,
        )

    @property
    def is_live(self) -> bool:
        return self.outcome is None

    @property
    def duration_s(self) -> float:
        return self.ended_at - self.started_at

    @property
    def trains(self) -> bool:
        """Whether the user has asked to measure it, or it has shown that it trains."""
        return self.subject == CALL or self.training_since is not None

    def overlaps(self, other: "Facts") -> bool:
        ends = [facts.ended_at + _ROW_DELAY_S if facts.is_live else facts.ended_at for facts in (self, other)]
        return min(ends) - max(self.started_at, other.started_at) > _MIN_OVERLAP_S
