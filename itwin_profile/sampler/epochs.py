"""Records each epoch with the cuts at its ends, and logs its figures at once."""

from itwin_profile.loggers.entries import Metrics, log_event
from itwin_profile.recording.events import Event
from itwin_profile.sampler.cuts import Edge
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import EPOCH, Begin, Span
from itwin_profile.timeline.usage import Usage, add_up, between


class EpochLog:
    """A new sampler is told of the recent epochs again. It passes over those among the `earlier` events."""

    def __init__(self, begin: Begin, event_log: EventLog, earlier: list[Event]) -> None:
        self._begin, self._event_log = begin, event_log
        self._recorded_starts_s = {event["start_s"] for event in earlier if event["event"] == "epoch"}

    def record(self, span: Span, start: Edge, end: Edge) -> None:
        origin, seconds = self._begin.at, span.end - span.start
        if span.start - origin in self._recorded_starts_s:
            return
        epoch = {"event": "epoch", "number": span.occurrence, "start_s": span.start - origin, "seconds": seconds}
        epoch.update(steps=span.steps, samples=span.samples, tokens=span.tokens)
        timestamp_ms = round((self._begin.unix_time + span.end - origin) * 1e3)
        point = Metrics(_values(span, _usage(start, end)), span.occurrence, timestamp_ms, EPOCH)
        # In one write, so that a restarted sampler finds all or nothing.
        self._event_log.events(start.to_event(origin), end.to_event(origin), log_event(point), epoch)


def _usage(start: Edge, end: Edge) -> Usage:
    """A GPU that has never given an energy, as when another has its sensor, is not missing from the sum."""
    usages = []
    for number, cut in end.cuts.items():
        usage = between(start.cuts[number], cut, end.at - start.at)
        usages.append(usage if cut.energy_covered_s or cut.error_J else usage.without_energy())
    return add_up(usages)


def _values(span: Span, usage: Usage) -> dict[str, float]:
    seconds, energy_J = span.end - span.start, usage.span_energy_J
    values = {
        "epoch_duration_s": seconds,
        "epoch_gpu_energy_J": energy_J,
        "epoch_gpu_utilization_percent": usage.span_busy_percent,
    }
    for unit, count in (("step", span.steps), ("sample", span.samples), ("token", span.tokens)):
        if count:
            values[f"epoch_{unit}s_per_s"] = count / seconds
            values[f"epoch_energy_per_{unit}_J"] = None if energy_J is None else energy_J / count
    return {key: value for key, value in values.items() if value is not None}
