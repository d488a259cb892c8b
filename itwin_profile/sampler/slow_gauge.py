"""A GPU whose updates come seldom and late, each with the time at which it was taken."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from itwin_profile.backends.base import EXPORTER_PERIOD_S, Reading, Status
from itwin_profile.recording.usage import Usage
from itwin_profile.sampler.devices.energy import EnergyMeter, EnergyTotals
from itwin_profile.sampler.devices.history import Cut, DeviceHistory

_USUAL_PAUSES = 3  # A silence of this many periods is a gap.
_LONGEST_BRIDGE_S = 600.0  # In a longer silence the GPU may well have been another pod's.
# A phase's ends are known only to the last update before them. Phases need 2.5 times this many updates.
_UPDATES_PER_PHASE_STEP = 8


class Stretch(NamedTuple):
    """What a GPU did between two updates."""

    since: float  # -inf for an update that only opens the account
    at: float
    energy_J: float
    covered_s: float
    integrated_s: float
    reading: Reading
    status: Status


def usual_period_s(times: Sequence[float]) -> float:
    """The mean time between updates, gaps aside. Scrapes every 20 s show a period of 30 s as 20, 40, 20, 40."""
    pauses = [later - earlier for earlier, later in pairwise(times)] or [EXPORTER_PERIOD_S]
    longest_s = 2.5 * median(pauses)
    return fmean(pause for pause in pauses if pause <= longest_s)


class SlowGauge(DeviceHistory):
    """Updates wait here until a row takes them. `delay_s` is how much longer than the source we take to see one.

    The base's utilisation track stays empty, so that no line of code is blamed for half a minute's mean.
    """

    def __init__(
        self,
        number: int,
        on_incident: Callable[[str, str], None],
        delay_s: float = 0.0,
        resume: EnergyTotals | None = None,
    ) -> None:
        super().__init__(number, on_incident)
        self.energy = EnergyMeter(on_incident, resume=resume, max_pause_s=math.inf)
        self.resume, self._delay_s = resume, delay_s
        self.period_s = EXPORTER_PERIOD_S
        self.resolution_s = _UPDATES_PER_PHASE_STEP * self.period_s
        self.read_at = resume.at if resume else -math.inf
        self._times: deque[float] = deque(maxlen=21)
        self._waiting: deque[Stretch] = deque()
        self._first_seen_at = math.inf
        self._timely = Usage()

    @property
    def knows_period(self) -> bool:
        return len(self._times) > 1

    @property
    def longest_pause_s(self) -> float:
        return _USUAL_PAUSES * self.period_s + self._delay_s

    def add_update(self, at: float, reading: Reading, status: Status, now: float) -> None:
        with self.lock:
            if at < self.read_at + 0.005:  # Seen before, perhaps by the sampler that this one replaces.
                return
            since, is_gap = self.read_at, at - self.read_at > self.longest_pause_s
            if at - since > max(_LONGEST_BRIDGE_S, self.longest_pause_s):
                since, self.energy = -math.inf, EnergyMeter(self.on_incident, max_pause_s=math.inf)
            elif is_gap:
                # The counter may bridge a gap. Power and utilisation say nothing of it.
                self.energy.add(at - 0.001, None, None)
                reading = replace(reading, utilization_percent=None)
            before = self.energy.totals_at(at) or EnergyTotals(at)
            self.energy.add(at, reading.energy_J, reading.power_W)
            after = self.energy.totals_at(at) or before
            self.energy.forget_before(at)
            added = Usage(after.energy_J - before.energy_J, after.covered_s - before.covered_s)
            integrated_s = after.integrated_s - before.integrated_s
            self._waiting.append(Stretch(since, at, *added[:2], integrated_s, reading, status))
            if not is_gap and now - at <= self.longest_pause_s:
                self._timely = self._timely.plus(added)
            self._times.append(at)
            self.period_s = usual_period_s(self._times)
            self.resolution_s = _UPDATES_PER_PHASE_STEP * self.period_s
            self.read_at, self._first_seen_at = at, min(self._first_seen_at, now)

    def is_awaited(self, end: float) -> bool:
        """Whether an update is due that a row ending at `end` would lack."""
        with self.lock:
            has_update = bool(self._waiting) and self._waiting[0].at <= end + 1e-6
            return not has_update and end - self.read_at <= self.longest_pause_s

    def take_stretches(self, end: float) -> list[Stretch]:
        with self.lock:
            return [self._waiting.popleft() for _ in range(sum(each.at <= end + 1e-6 for each in self._waiting))]

    def settled_until(self, now: float) -> float:
        """Nobody waits for an update that may be half a minute away."""
        return now

    def cut(self, at: float) -> Cut:
        """For phases: energy alone, and none that came too late to tell which phase it belongs to."""
        return Cut(at, self._timely if at >= self._first_seen_at else Usage(), 0.0)
