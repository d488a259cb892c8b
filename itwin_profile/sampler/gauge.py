"""What is known of one GPU: written by the thread that reads it, and read by the one that records."""

import threading
from collections.abc import Callable

from itwin_profile.backends.base import Reading, Status
from itwin_profile.recording.usage import Usage
from itwin_profile.sampler.energy import EnergyMeter, Totals
from itwin_profile.sampler.utilization import UtilizationTrack

_MEMORY_S = 120.0
_PATIENCE_S = 1.5  # for a counter that is slow to update


class Gauge:
    def __init__(
        self,
        number: int,
        on_incident: Callable[[str, str], None],
        power_limit_W: float | None = None,
        resume: Totals | None = None,
        longest_gap_s: float = 2.0,
    ) -> None:
        self.number = number
        self.lock = threading.Condition()
        self.energy = EnergyMeter(on_incident, power_limit_W, resume, longest_gap_s)
        self.utilization = UtilizationTrack(longest_gap_s)
        self.update_period_s = 0.1
        self.lowest_power_W: float | None = None
        self.read_at = 0.0
        self.is_dating = False  # The first reading's age is not yet known.
        self._has_counter = False
        self._statuses: list[Status] = []
        self._tidied_at = 0.0

    def add(self, at: float, reading: Reading) -> None:
        with self.lock:
            self.energy.add(at, reading.energy_J, reading.power_W)
            if reading.utilization_percent is not None:
                self.utilization.add(at, reading.utilization_percent, reading.power_W)
            if reading.power_W and reading.power_W < (self.lowest_power_W or float("inf")):
                self.lowest_power_W = reading.power_W
            self.read_at, self._has_counter = at, reading.energy_J is not None
            self.lock.notify_all()

    def add_status(self, status: Status) -> None:
        with self.lock:
            self._statuses.append(status)

    def take_statuses(self) -> list[Status]:
        with self.lock:
            statuses, self._statuses = self._statuses, []
        return statuses

    def knows(self, at: float) -> bool:
        """Whether the readings have got past `at`."""
        return not self.is_dating and (self.energy.settled_until if self._has_counter else self.read_at) >= at

    def is_worth_waiting_for(self, at: float, now: float) -> bool:
        return not self.knows(at) and now - at < _PATIENCE_S and now - self.read_at < _PATIENCE_S / 3

    def usage_at(self, at: float) -> Usage:
        with self.lock:
            totals = self.energy.totals_at(at) or Totals(at)
            return Usage(totals.energy_J, totals.covered_s, *self.utilization.totals_at(at))

    def tidy(self, now: float, needed_s: float) -> None:
        if now - self._tidied_at > _MEMORY_S / 4:
            self._tidied_at = now
            with self.lock:
                self.energy.forget_before(now - needed_s - _MEMORY_S)
                self.utilization.forget_before(now - needed_s - _MEMORY_S)
