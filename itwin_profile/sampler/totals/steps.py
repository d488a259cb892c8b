"""Sets the steady state, from the end of the first steps to the end of the last, against the histories."""

from collections import deque
from dataclasses import replace
from typing import Any

from itwin_profile.recording.profile import Usage
from itwin_profile.recording.steps import FIRST_STEPS, StepMark, StepRecord
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.protocol import Progress

_MAX_MARKS = 32


class StepTotals:
    """Accumulates the GPUs' usage over the steady state. After a restart, `profile` is the previous sampler's."""

    def __init__(self, origin: float, profile: dict[str, Any]) -> None:
        self._origin, self._record = origin, StepRecord.from_profile(profile)
        self._unmetered: deque[float] = deque()  # the ends of steps, up to which the histories are not complete yet
        self._metered_until: tuple[float, dict[int, Usage]] | None = None

    def add(self, progress: Progress) -> None:
        told, record = progress.record, self._record
        first = [each._replace(at=each.at - self._origin) for each in told.first]
        if first[:1] != record.first[:1]:  # The first step, or the first of those that the script counts itself.
            record, self._metered_until = StepRecord(), None
            self._unmetered.clear()
        if len(record.first) < len(first) == FIRST_STEPS:
            self._unmetered.append(told.first[-1].at)
        marks = record.marks
        if progress.steady_end is not None:
            end = progress.steady_end._replace(at=progress.steady_end.at - self._origin)
            if [end] != marks[-1:]:
                self._unmetered.append(progress.steady_end.at)
                # CUDA events may show that the GPU was not as far as an earlier update said.
                earlier = [mark for mark in marks if mark.steps < end.steps and mark.at < end.at]
                marks = _spread(first[-1], [*earlier, end])
        self._record = replace(told, first=first, marks=marks, usage=record.usage, metered_s=record.metered_s)

    def settle(self, histories: list[DeviceHistory], until: float) -> None:
        while self._unmetered and (at := self._unmetered[0]) <= until:
            self._unmetered.popleft()
            if self._metered_until and at <= self._metered_until[0]:
                continue
            now = {history.number: history.cut(at).usage for history in histories}
            since, before = self._metered_until or (at, {})
            for number in now.keys() & before.keys():
                self._record.usage[number] = self._record.usage.get(number, Usage()).plus(
                    now[number].plus(before[number], -1)
                )
            self._record.metered_s += at - since
            self._metered_until = (at, now)

    def snapshot(self) -> dict[str, Any]:
        return {"step_record": self._record.to_json()} if self._record.first or self._record.gpu_times else {}


def _spread(start: StepMark, marks: list[StepMark]) -> list[StepMark]:
    """Past the limit, drop the mark whose neighbours are closest."""
    if len(marks) > _MAX_MARKS:
        times = [each.at for each in (start, *marks)]
        del marks[min(range(len(marks) - 1), key=lambda index: times[index + 2] - times[index])]
    return marks
