"""What is known of one GPU's recent past: written by the thread that reads it, and read by the one that records."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from itwin_profile.backends.base import Status
from itwin_profile.recording.usage import DeviceProfile, SensorTraits, Usage
from itwin_profile.sampler.devices.energy import EnergyMeter, EnergyTotals
from itwin_profile.sampler.devices.power import PowerTrack
from itwin_profile.sampler.devices.utilization import UtilizationTrack

_MEMORY_S = 120.0
_MAX_DELAY_S = 4.5  # for a counter that is read seldom
_SILENT_AFTER_S = 1.3
_MAX_CUT_ERROR = 0.05  # of a span's energy
_MIN_WINDOWS_PER_SPAN = 1.25  # of the utilisation sensor
_MAX_UNCOVERED = 0.02  # of a span's time


class Cut(NamedTuple):
    """A GPU's cumulative usage at the start or end of a span, and how much energy may be on the wrong side."""

    at: float
    usage: Usage
    error_J: float


class DeviceHistory:
    """One GPU's energy, power, utilisation and status over the last two minutes. Hold `lock` to use its parts."""

    def __init__(
        self,
        number: int,
        on_incident: Callable[[str, str], None],
        power_limit_W: float | None = None,
        resume: EnergyTotals | None = None,
        profile: DeviceProfile | None = None,
    ) -> None:
        self.number, self.on_incident = number, on_incident
        self.lock = threading.Condition()
        self.energy = EnergyMeter(on_incident, power_limit_W, resume)
        self.utilization = UtilizationTrack()
        self.power = PowerTrack(profile.power if profile else None)
        self.traits = profile.sensors if profile else SensorTraits()
        self.default_power_limit_W: float | None = None
        self.resolution_s = 0.1  # the time between two points of the energy curve
        self.is_power_dated = False  # whether the times of the power's updates are known
        self.read_at = -math.inf  # of the last read that gave anything
        self.has_energy = self.has_utilization = False  # whether the last reads of them worked
        self._statuses: deque[tuple[float, Status]] = deque()
        self._trimmed_at = 0.0

    def add_status(self, at: float, status: Status) -> None:
        with self.lock:
            self._statuses.append((at, status))

    def take_statuses(self, until: float) -> list[Status]:
        with self.lock:
            return [self._statuses.popleft()[1] for _ in range(sum(at <= until for at, _ in self._statuses))]

    def profile(self) -> dict[str, Any]:
        with self.lock:
            return DeviceProfile(self.power.levels, self.traits).to_json()

    def knows_energy(self, at: float) -> bool:
        return not self.has_energy or self.energy.settled_until >= at

    def settled_until(self, now: float) -> float:
        """The instant up to which no more readings are to be expected."""
        with self.lock:
            if now - self.read_at > _SILENT_AFTER_S:
                return now - _SILENT_AFTER_S
            tracks = [self.energy] * self.has_energy + [self.utilization] * self.has_utilization
            return max(min((track.settled_until for track in tracks), default=self.read_at), now - _MAX_DELAY_S)

    def cut(self, at: float) -> Cut:
        with self.lock:
            totals = self.energy.totals_at(at) or EnergyTotals(at)
            usage = Usage(totals.energy_J, totals.covered_s, *self.utilization.totals_at(at))
            return Cut(at, usage, self.energy.cut_error_J(at))

    def usage_between(self, start: Cut, end: Cut) -> Usage:
        """A span's usage. A figure is left out where the readings cannot tell the span's own from its neighbours'."""
        usage = end.usage.plus(start.usage, -1)
        if end.at - start.at < _MIN_WINDOWS_PER_SPAN * self.utilization.window_s:
            usage = usage._replace(busy_s=0.0, busy_covered_s=0.0)
        is_whole = usage.energy_covered_s >= (1 - _MAX_UNCOVERED) * (end.at - start.at) - self.resolution_s
        if is_whole and start.error_J + end.error_J <= _MAX_CUT_ERROR * usage.energy_J:
            return usage
        return usage._replace(energy_J=0.0, energy_covered_s=0.0)

    def trim(self, now: float, needed_s: float) -> None:
        with self.lock:
            self.power.classify(self.utilization)
            if now - self._trimmed_at > _MEMORY_S / 4:
                self._trimmed_at = now
                for track in (self.energy, self.utilization, self.power):
                    track.forget_before(now - needed_s - _MEMORY_S)
