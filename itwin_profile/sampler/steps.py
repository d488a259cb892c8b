"""Records the trainer's steps: the first ones, a tally of the rest, and a cut at each end of the steady state."""

from itwin_profile.recording.steps import FIRST_STEPS, StepMark
from itwin_profile.recording.tallies import PROGRESS, STEADY
from itwin_profile.sampler.cuts import Edge
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import Progress
from itwin_profile.sampler.tallies import TallyLog


class StepLog:
    """Which step is the last shows only when the call ends, so the cut at the newest is kept until then."""

    def __init__(self, origin: float, event_log: EventLog, tallies: TallyLog) -> None:
        self._origin, self._event_log, self._tallies = origin, event_log, tallies
        self._first_steps: list[StepMark] = []
        self._steady_end: Edge | None = None

    def tally(self, progress: Progress, histories: list[DeviceHistory]) -> None:
        if progress.first_steps and progress.first_steps != self._first_steps:
            self._record_first_steps(progress.first_steps, histories)
        counts = (progress.steps, progress.samples, progress.tokens)
        if progress.steps and self._tallies.has_changed((PROGRESS,), counts):
            self._tallies.update((PROGRESS,), progress.last_step_at - self._origin, counts)
        if (end := progress.steady_end) and not (self._steady_end and self._steady_end.at == end.at):
            self._steady_end = Edge(end.at, histories)
            self._tallies.update((STEADY,), end.at - self._origin, end[1:])

    def end(self, histories: list[DeviceHistory]) -> None:
        if self._steady_end is not None:
            self._steady_end.refresh(histories)
            self._event_log.events(self._steady_end.to_event(self._origin))

    def _record_first_steps(self, marks: list[StepMark], histories: list[DeviceHistory]) -> None:
        self._first_steps = marks
        self._event_log.event("first_steps", marks=[mark._replace(at=mark.at - self._origin) for mark in marks])
        if len(marks) == FIRST_STEPS:
            self._event_log.events(Edge(marks[-1].at, histories).to_event(self._origin))
