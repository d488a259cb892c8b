"""Tallies the trainer's phases with what the GPUs did in them, and names the phase of each row."""

import math
from collections import deque
from dataclasses import dataclass

from itwin_profile.recording.cuts import Cut, Cuts
from itwin_profile.recording.events import Event
from itwin_profile.recording.samples import NO_PHASE
from itwin_profile.recording.tallies import PHASE, PHASE_USAGE
from itwin_profile.sampler.cuts import Edge
from itwin_profile.sampler.devices.history import DeviceHistory, cut_all
from itwin_profile.sampler.epochs import EpochLog
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import EPOCH, PhasePath, Progress, Span
from itwin_profile.sampler.tallies import TallyLog
from itwin_profile.timeline.usage import Usage, add_up, between

_MAX_RECENT_SPANS = 2000
_MAX_SPAN_ERROR = 0.25  # A span that is less certain counts as unmeasured, so that it cannot void the others.
_MIN_OPEN_S = 3.0  # A younger span waits for its end, which tells whether it is long enough for the sensors.


@dataclass
class _OpenSpan:
    """A span whose usage is tallied up to the instant `until`, at which the GPUs had `cuts`."""

    start: Edge
    until: float
    cuts: Cuts | None = None  # None while nothing of it is tallied


class PhaseLog:
    """A span that is still open is tallied piece by piece, so a job that is killed keeps it."""

    def __init__(self, origin: float, tallies: TallyLog, epochs: EpochLog) -> None:
        self._origin, self._tallies, self._epochs = origin, tallies, epochs
        self._resumed_at = origin + tallies.closed_s  # An earlier sampler has tallied all before it.
        self._ended: deque[Span] = deque()
        self._open: dict[tuple[PhasePath, float], _OpenSpan] = {}
        self._gains: dict[tuple[int, PhasePath], list[Usage]] = {}  # of the batch in hand

    def add(self, ended: list[Span]) -> None:
        self._ended.extend(ended)

    def tally(self, at: float, progress: Progress, histories: list[DeviceHistory], is_last: bool) -> None:
        """Tally all until `at`, the instant of `progress`, up to which the histories are complete."""
        while self._ended and self._ended[0].end <= at:
            self._close(self._ended.popleft(), histories)
        self._open = {(span.path, span.start): self._state(span, histories) for span in progress.running}
        cuts = cut_all(histories, at) if self._open else {}
        for (path, start), state in self._open.items():
            if at - start >= _MIN_OPEN_S or is_last:
                self._continue(path, state, at, cuts, histories)

        self._tally_times(at, progress)
        for (number, path), usages in self._gains.items():
            gain = add_up(usages)
            amounts = (gain.energy_J, gain.energy_covered_s, gain.busy_s, gain.busy_covered_s, gain.error_J)
            self._tallies.add((PHASE_USAGE, str(number), *path), at - self._origin, amounts)
        self._gains.clear()

    def _tally_times(self, at: float, progress: Progress) -> None:
        totals = dict(progress.tallies)
        for span in progress.running:
            count, seconds = totals.get(span.path, (0, 0.0))
            totals[span.path] = (count + 1, seconds + span.end - span.start)
        for path, amounts in totals.items():
            name = (PHASE, *path)
            if self._tallies.has_changed(name, amounts):
                self._tallies.resume(name)
                self._tallies.update(name, at - self._origin, amounts)

    def _state(self, span: Span, histories: list[DeviceHistory]) -> _OpenSpan:
        if state := self._open.get((span.path, span.start)):
            return state
        state = _OpenSpan(Edge(span.start, histories), span.start)
        if span.start < self._resumed_at:
            state.until, state.cuts = self._resumed_at, _inner(cut_all(histories, self._resumed_at))
        return state

    def _continue(
        self, path: PhasePath, state: _OpenSpan, at: float, cuts: Cuts, histories: list[DeviceHistory]
    ) -> None:
        """A gap cannot be divided, so its piece waits for the readings to come back."""
        is_long_enough = all(at - state.start.at >= cut.shortest_energy_s for cut in cuts.values())
        if is_long_enough and all(math.isfinite(cut.error_J) for cut in cuts.values()):
            self._add_piece(path, state, at, _inner(cuts), histories)

    def _close(self, span: Span, histories: list[DeviceHistory]) -> None:
        state, end = self._state(span, histories), Edge(span.end, histories)
        if span.path[-1] == EPOCH:
            state.start.refresh(histories)
            self._epochs.record(span, state.start, end)
        if span.end <= state.until:
            return
        cuts = end.cuts
        if state.cuts is not None:  # The whole span is long enough, however short its last piece is.
            cuts = {number: cut._replace(shortest_energy_s=0, shortest_busy_s=0) for number, cut in cuts.items()}
        self._add_piece(span.path, state, span.end, cuts, histories)

    def _add_piece(
        self, path: PhasePath, state: _OpenSpan, at: float, cuts: Cuts, histories: list[DeviceHistory]
    ) -> None:
        if state.cuts is None or not state.cuts.keys() >= cuts.keys():
            state.start.refresh(histories)
        before = {**state.start.cuts, **(state.cuts or {})}
        for number, cut in cuts.items():
            usage = between(before[number], cut, at - state.until)
            span_J = cut.energy_J - state.start.cuts.get(number, before[number]).energy_J
            if usage.error_J > _MAX_SPAN_ERROR * span_J:
                usage = usage.without_energy()
            self._gains.setdefault((number, path), []).append(usage)
        state.until, state.cuts = at, cuts


def _inner(cuts: Cuts) -> Cuts:
    """Cuts between two pieces of one span. What they put on the wrong side stays in the span, and is no error."""
    return {number: Cut(*cut[: Cut._fields.index("error_J")]) for number, cut in cuts.items()}


class RowPhases:
    """Numbers the phases that rows are labelled with. `earlier` are the events of a previous sampler."""

    def __init__(self, event_log: EventLog, earlier: list[Event]) -> None:
        self._event_log = event_log
        self._numbers = {event["path"]: event["number"] for event in earlier if event["event"] == "phase"}
        self._recent: deque[Span] = deque(maxlen=_MAX_RECENT_SPANS)
        self._running: list[Span] = []

    def add(self, progress: Progress) -> None:
        self._recent.extend(progress.ended)
        self._running = progress.running

    def number_for(self, start: float, end: float) -> int:
        """The innermost phase that takes up half of an interval or more."""
        while self._recent and self._recent[0].end < start:
            self._recent.popleft()
        seconds: dict[PhasePath, float] = {}
        for span in (*self._recent, *(span._replace(end=end) for span in self._running)):
            seconds[span.path] = seconds.get(span.path, 0.0) + max(min(span.end, end) - max(span.start, start), 0)
        path = max((path for path in seconds if seconds[path] >= (end - start) / 2), key=len, default=None)
        if path is None:
            return NO_PHASE
        name = "/".join(path)
        if name not in self._numbers:
            self._numbers[name] = len(self._numbers)
            self._event_log.event("phase", number=self._numbers[name], path=name)
        return int(self._numbers[name])
