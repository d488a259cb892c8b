"""Records the trainer's steps: the first ones, a tally of the rest, and a cut at each end of the steady state."""

from itwin_profile.loggers.entries import Metrics
from itwin_profile.recording.metrics import PACE_AXIS, pace_values
from itwin_profile.recording.steps import FIRST_STEPS, SIZED_STEPS, LongStep, StepMark
from itwin_profile.recording.tallies import PROGRESS, STEADY
from itwin_profile.sampler.cuts import Edge
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import Begin, Progress
from itwin_profile.sampler.tallies import TallyLog

_MIN_LONG_STEP_OVER_AGE = 0.0005  # A shorter one moves no rate, and a long call could have millions.
# The curves get a point each fiftieth of the call's age, within these bounds.
_PACE_PERIOD_OVER_AGE = 0.02
_MIN_PACE_PERIOD_S = 1.5
_MAX_PACE_PERIOD_S = 60.0


class StepLog:
    """Which step is the last shows only when the call ends, so the cut at the newest is kept until then."""

    def __init__(self, begin: Begin, event_log: EventLog, tallies: TallyLog) -> None:
        self._begin, self._origin, self._event_log, self._tallies = begin, begin.at, event_log, tallies
        self._first_steps: list[StepMark] = []
        self._steady_end: Edge | None = None
        self._long_steps: list[LongStep] = []
        self._sizes: list[tuple[float, float]] = []
        self._has_recorded_sizes = False
        self._last_save: tuple[float, int] | None = None
        self._paced: StepMark | None = None  # the step of the curves' last point

    def add(self, progress: Progress) -> None:
        self._sizes = progress.step_sizes or self._sizes
        step = progress.long_step
        if step is not None and step.seconds >= _MIN_LONG_STEP_OVER_AGE * (step.end.at - self._origin):
            self._long_steps.append(step)

    def record_long_step(self, until: float, histories: list[DeviceHistory]) -> list[float]:
        """The longest since the last tally may turn out to end a cycle. Returns its end, if there is one."""
        due = [step for step in self._long_steps if step.end.at <= until]
        self._long_steps = self._long_steps[len(due) :]
        if not due:
            return []
        end, seconds = max(due, key=lambda step: step.seconds)
        event = {"event": "long_step", "end": end._replace(at=end.at - self._origin), "seconds": round(seconds, 4)}
        self._event_log.events(Edge(end.at, histories).to_event(self._origin), event)
        return [end.at]

    def tally(self, progress: Progress, histories: list[DeviceHistory]) -> None:
        if progress.first_steps and progress.first_steps != self._first_steps:
            self._record_first_steps(progress.first_steps, histories)
        if progress.last_save is not None and progress.last_save != self._last_save:
            saved_at, steps = self._last_save = progress.last_save
            self._event_log.event("checkpoint", elapsed_s=saved_at - self._origin, steps=steps)
        counts = (progress.steps, progress.samples, progress.tokens)
        if progress.steps and self._tallies.has_changed((PROGRESS,), counts):
            self._tallies.update((PROGRESS,), progress.last_step_at - self._origin, counts)
        if (end := progress.steady_end) and not (self._steady_end and self._steady_end.at == end.at):
            self._steady_end = Edge(end.at, histories)
            self._tallies.update((STEADY,), end.at - self._origin, end[1:])
            self._log_pace(end if progress.samples or progress.tokens else end._replace(samples=0, tokens=0))
        if progress.steps > 2 * SIZED_STEPS:  # By now the GPU has passed those steps too.
            self._record_sizes()

    def end(self, histories: list[DeviceHistory]) -> None:
        self._record_sizes()
        if self._steady_end is not None:
            self._steady_end.refresh(histories)
            self._event_log.events(self._steady_end.to_event(self._origin))

    def _record_first_steps(self, marks: list[StepMark], histories: list[DeviceHistory]) -> None:
        self._first_steps, self._paced, self._has_recorded_sizes = marks, marks[-1], False
        self._event_log.event("first_steps", marks=[mark._replace(at=mark.at - self._origin) for mark in marks])
        if len(marks) == FIRST_STEPS:
            self._event_log.events(Edge(marks[-1].at, histories).to_event(self._origin))

    def _record_sizes(self) -> None:
        if self._sizes and not self._has_recorded_sizes:
            self._has_recorded_sizes = True
            self._event_log.event(
                "step_sizes", steps=[[round(MiB, 3), round(seconds, 5)] for MiB, seconds in self._sizes]
            )

    def _log_pace(self, mark: StepMark) -> None:
        elapsed_s = mark.at - self._origin
        period_s = min(max(_PACE_PERIOD_OVER_AGE * elapsed_s, _MIN_PACE_PERIOD_S), _MAX_PACE_PERIOD_S)
        if self._paced is not None and mark.steps > self._paced.steps and mark.at - self._paced.at >= period_s:
            timestamp_ms = round((self._begin.unix_time + elapsed_s) * 1e3)
            self._event_log.log(Metrics(pace_values(self._paced, mark), mark.steps, timestamp_ms, PACE_AXIS))
            self._paced = mark
