"""The spans of the script's own MLflow runs within a call, from the `run` events at their two ends."""

from collections.abc import Iterable
from dataclasses import dataclass

from itwin_profile.recording.events import Event
from itwin_profile.recording.profile import Usage


@dataclass
class RunSpan:
    """A time in which one run was open."""

    opened: Event
    closed: Event | None = None
    is_concurrent: bool = False  # whether another thread had a run of its own open meanwhile

    @property
    def run_id(self) -> str:
        return str(self.opened["run_id"])

    @property
    def start_s(self) -> float:
        return float(self.opened["elapsed_s"])

    def end_s(self, call_end_s: float) -> float:
        return float(self.closed["elapsed_s"]) if self.closed else call_end_s

    @property
    def usage(self) -> dict[int, Usage] | None:
        """By device. None if the sampler or the GPUs changed in between, so that the two ends do not compare."""
        before, after = self.opened, self.closed
        if after is None or after["sampler"] != before["sampler"] or after["usage"].keys() != before["usage"].keys():
            return None
        return {int(key): Usage(*each).plus(Usage(*before["usage"][key]), -1) for key, each in after["usage"].items()}


class RunSpans:
    """Pairs the events as they come. The job's own run has no span: it gets the whole call."""

    def __init__(self, job_run_id: str | None, events: Iterable[Event] = ()) -> None:
        self._job_run_id = job_run_id
        self._open: dict[str, RunSpan] = {}
        self.spans: list[RunSpan] = []
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        for event in (each for each in events if each["run_id"] != self._job_run_id):
            if event["is_open"]:
                self.spans.append(span := RunSpan(event))
                for other in (each for each in self._open.values() if each.opened["thread"] != event["thread"]):
                    span.is_concurrent = other.is_concurrent = True
                self._open[span.run_id] = span
            elif event["run_id"] in self._open:
                self._open.pop(event["run_id"]).closed = event
