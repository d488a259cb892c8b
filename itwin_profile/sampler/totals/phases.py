"""Sets the trainer's phases against the histories. It keeps totals, so its size does not grow with the job."""

from collections import deque
from typing import Any

from itwin_profile.loggers.entries import Metrics, log_event
from itwin_profile.recording.profile import MIN_COVERAGE, Usage
from itwin_profile.recording.samples import NO_PHASE
from itwin_profile.sampler.devices.history import Cut, DeviceHistory
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import EPOCH, Begin, PhasePath, Progress, Span

_UPDATES_PER_SPAN = 2.5  # A shorter span has no sensor update to itself.
_Usages = dict[int, Usage]  # by device number


class PhaseTotals:
    """Accumulates GPU energy and busy time per phase, and records each epoch.

    After a restart, `profile` holds the previous sampler's totals, and `epoch_starts_s` the epochs that it recorded.
    """

    def __init__(self, begin: Begin, event_log: EventLog, profile: dict[str, Any], epoch_starts_s: set[float]) -> None:
        self._epoch_starts_s = epoch_starts_s
        self._begin, self._event_log = begin, event_log
        self.progress = Progress()
        self._waiting: deque[Span] = deque()
        self._recent: deque[Span] = deque(maxlen=2000)
        self._at_start: dict[tuple[PhasePath, float], dict[int, Cut]] = {}  # Spans can outlast a history's memory.
        self._numbers: dict[PhasePath, int] = {tuple(path): n for n, path in enumerate(profile.get("numbered", []))}
        self._measured: dict[PhasePath, _Usages] = {
            tuple(phase["path"]): {int(number): Usage(*usage) for number, usage in phase["usage"].items()}
            for phase in profile.get("phases", [])
        }

    def add(self, progress: Progress) -> None:
        self.progress = progress
        self._waiting.extend(progress.ended)
        self._recent.extend(progress.ended)

    def settle(self, histories: list[DeviceHistory], until: float) -> None:
        """Account for what lies before `until`, up to which the histories are complete."""
        for span in self.progress.running:
            if span.start <= until and (span.path, span.start) not in self._at_start:
                self._at_start[span.path, span.start] = {
                    history.number: history.cut(span.start) for history in histories
                }
        while self._waiting and self._waiting[0].end <= until:
            span = self._waiting.popleft()
            usages = self._usages(span, histories)
            self._at_start.pop((span.path, span.start), None)
            _add(self._measured.setdefault(span.path, {}), usages)
            if span.path[-1] == EPOCH and span.start - self._begin.at not in self._epoch_starts_s:
                self._record_epoch(span, usages, sum(history.energy.settled_until > 0 for history in histories))
        wanted = {(span.path, span.start) for span in (*self.progress.running, *self._waiting)}
        self._at_start = {key: usages for key, usages in self._at_start.items() if key in wanted}

    def number_for(self, start: float, end: float) -> int:
        """The innermost phase that takes up half of an interval or more."""
        while self._recent and self._recent[0].end < start:
            self._recent.popleft()
        seconds: dict[PhasePath, float] = {}
        for span in (*self._recent, *(span._replace(end=end) for span in self.progress.running)):
            seconds[span.path] = seconds.get(span.path, 0.0) + max(min(span.end, end) - max(span.start, start), 0)
        path = max((path for path in seconds if seconds[path] >= (end - start) / 2), key=len, default=None)
        if path is None:
            return NO_PHASE
        if path not in self._numbers:
            self._numbers[path] = len(self._numbers)
            self._event_log.event("phase", number=self._numbers[path], path="/".join(path))
        return self._numbers[path]

    def snapshot(self, histories: list[DeviceHistory], settled: Progress | None = None) -> dict[str, Any]:
        """The totals so far, open phases included; or those of the `settled` progress alone."""
        progress = settled or self.progress
        tallies = dict(progress.tallies)
        measured = {path: dict(usages) for path, usages in self._measured.items()}
        for span in progress.running:
            count, seconds = tallies.get(span.path, (0, 0.0))
            tallies[span.path] = (count + 1, seconds + span.end - span.start)
        for span in () if settled else (*self._waiting, *progress.running):
            _add(measured.setdefault(span.path, {}), self._usages(span, histories))
        return {
            "steps": progress.steps,
            "samples": progress.samples,
            "tokens": progress.tokens,
            "shortest_span_s": _UPDATES_PER_SPAN * max((history.resolution_s for history in histories), default=0),
            "numbered": list(self._numbers),
            "phases": [
                {"path": path, "count": count, "seconds": seconds, "usage": measured.get(path, {})}
                for path, (count, seconds) in tallies.items()
            ],
        }

    def _usages(self, span: Span, histories: list[DeviceHistory]) -> _Usages:
        def start_of(history: DeviceHistory) -> Cut:
            """A cut is better made late, when the readings on both sides of it are in."""
            kept = self._at_start.get((span.path, span.start), {}).get(history.number)
            return kept if kept and not history.remembers(span.start) else history.cut(span.start)

        return {
            history.number: history.usage_between(start_of(history), history.cut(span.end))
            for history in histories
            if span.end - span.start >= _UPDATES_PER_SPAN * history.resolution_s
        }

    def _record_epoch(self, span: Span, usages: _Usages, sensors: int) -> None:
        seconds = span.end - span.start
        counts = {"step": span.steps, "sample": span.samples, "token": span.tokens}
        values = {"epoch_duration_s": seconds}
        values.update({f"epoch_{unit}s_per_s": count / seconds for unit, count in counts.items() if count})
        metered = [usage for usage in usages.values() if usage.energy_covered_s >= MIN_COVERAGE * seconds]
        if metered and len(metered) >= sensors:  # A sum that lacks a GPU would pass for the whole.
            energy_J = values["epoch_gpu_energy_J"] = sum(usage.energy_J for usage in metered)
            values.update({f"epoch_energy_per_{unit}_J": energy_J / count for unit, count in counts.items() if count})
        seen_s = sum(usage.busy_covered_s for usage in usages.values())
        if seen_s >= MIN_COVERAGE * seconds * sum(usage.busy_covered_s > 0 for usage in usages.values()) > 0:
            values["epoch_gpu_utilization_percent"] = 100 * sum(usage.busy_s for usage in usages.values()) / seen_s
        timestamp_ms = round((self._begin.unix_time + span.end - self._begin.at) * 1e3)
        epoch = {"number": span.occurrence, "start_s": span.start - self._begin.at, "seconds": seconds, "usage": usages}
        epoch.update({f"{unit}s": count for unit, count in counts.items()})
        # In one write, so that a restarted sampler finds both or neither.
        self._event_log.events(
            log_event(Metrics(values, span.occurrence, timestamp_ms, EPOCH)), {"event": "epoch", **epoch}
        )


def _add(totals: _Usages, usages: _Usages) -> None:
    for number, usage in usages.items():
        totals[number] = totals.get(number, Usage()).plus(usage)
