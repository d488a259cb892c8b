"""What is known of one GPU's recent past: written by the thread that reads it, and read by the one that records."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from itwin_profile.backends.base import Status
from itwin_profile.recording.cuts import Cut, Cuts
from itwin_profile.recording.metrics import status_columns
from itwin_profile.recording.profile import DeviceProfile, SensorTraits
from itwin_profile.recording.samples import Row, or_absent, or_none
from itwin_profile.sampler.devices.energy import EnergyMeter, EnergyTotals
from itwin_profile.sampler.devices.power import PowerTrack
from itwin_profile.sampler.devices.utilization import UtilizationTrack

_MEMORY_S = 120.0
# An error in dating moves energy to the next row. Where that row has none, its power must not be kept.
_MAX_ROW_ERROR = 0.1
_MIN_UNDATED_ROW_COVERAGE = 0.9
_MIN_ROW_COVERAGE = 0.5  # A reading of less than this share of an interval does not stand for it.
_MAX_DELAY_S = 4.5  # for a counter that is read seldom
_SILENT_AFTER_S = 1.3
_MIN_UPDATES_PER_SPAN = 2.5  # A shorter span has no update of the energy to itself.
_MIN_WINDOWS_PER_SPAN = 1.25  # of the utilisation sensor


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
        self.heard_at = -math.inf  # the same, also of reads that have not been added yet
        self.needed_at = math.inf  # the end of the next interval that is to be recorded
        self.has_energy = self.has_utilization = False  # whether the last reads of them worked
        self.idle_until: float | None = None  # for a GPU that was chosen late, and idle from the call's start
        self._statuses: deque[tuple[float, Status]] = deque()
        self._trimmed_at = 0.0
        # As of the last row:
        self._row_totals: EnergyTotals | None = None
        self._row_busy = (0.0, 0.0)
        self._row_status: tuple[float, list[Status]] = (-math.inf, [])

    def add_idle_start(self, start: float, end: float) -> None:
        """Before the first reading."""
        self.idle_until = end
        self.utilization.add(start, 0.0)
        self.utilization.add(end, 0.0)

    def add_status(self, at: float, status: Status) -> None:
        with self.lock:
            self._statuses.append((at, status))

    def profile(self) -> dict[str, Any]:
        with self.lock:
            return DeviceProfile(self.power.levels, self.traits).to_json()

    def knows_energy(self, at: float) -> bool:
        return not self.has_energy or self.energy.settled_until >= at

    def settled_until(self, now: float) -> float:
        """The instant up to which no more readings are to be expected."""
        with self.lock:
            if now - max(self.read_at, self.heard_at) > _SILENT_AFTER_S:
                return now - _SILENT_AFTER_S
            settled = []
            if self.has_energy:
                settled.append(self.energy.settled_until)
            if self.has_utilization:
                settled.append(self.utilization.settled_until)
            return max(min(settled, default=self.read_at), now - _MAX_DELAY_S)

    def remembers(self, at: float) -> bool:
        """Whether `cut` can still be asked for `at`."""
        return at > self._trimmed_at - _MEMORY_S

    @property
    def shortest_span_s(self) -> float:
        """The shortest span whose energy can be told."""
        return _MIN_UPDATES_PER_SPAN * self.resolution_s

    def cut(self, at: float) -> Cut:
        with self.lock:
            totals = self.energy.totals_at(at) or EnergyTotals(at)
            busy_s, busy_covered_s = self.utilization.totals_at(at)
            return Cut(
                totals.energy_J,
                totals.covered_s,
                busy_s,
                busy_covered_s,
                totals.integrated_s,
                self.energy.cut_error_J(at) if self.energy.settled_until else 0.0,  # Some GPUs give no energy at all.
                totals.date_error_s * self.energy.power_near_W(at),
                self.shortest_span_s,
                _MIN_WINDOWS_PER_SPAN * self.utilization.window_s,
            )

    def is_awaited(self, end: float) -> bool:
        """Whether a reading is still to come that a row ending at `end` would lack. A driver's never is."""
        return False

    def fill(self, row: Row, origin: float, holds_back: bool = False) -> Row:
        """Put the readings of one interval into its row, whose `energy_J` is the total before it."""
        end = origin + row.elapsed_s
        with self.lock:
            if self._row_totals is None:
                self._row_totals = self.energy.totals_at(origin)
                self._row_busy = self.utilization.totals_at(max(origin, end - row.duration_s))
            before, after = self._row_totals, self.energy.totals_at(end)
            (busy_before, seen_before), self._row_busy = self._row_busy, self.utilization.totals_at(end)
            statuses = [self._statuses.popleft()[1] for _ in range(sum(at <= end for at, _ in self._statuses))]
        if statuses:
            self._row_status = (end, statuses[-1:])
        elif self.read_at >= end and end - self._row_status[0] < 1.5:
            statuses = self._row_status[1]  # The interval was shorter than the time between two readings.
        columns = status_columns(statuses)
        if (seen_s := self._row_busy[1] - seen_before) >= _MIN_ROW_COVERAGE * row.duration_s:
            columns.update(utilization_percent=100 * (self._row_busy[0] - busy_before) / seen_s)
        if before is not None and after is not None:
            # Inside a long segment, a later cut may be given less than an earlier one was.
            after = after._replace(energy_J=max(after.energy_J, before.energy_J))
            self._row_totals, added_J = after, after.energy_J - before.energy_J
            columns.update(counter_J=or_absent(after.counter_J), age_s=max(end - after.at, 0))
            if (covered_s := after.covered_s - before.covered_s) > 1e-6:
                columns.update(energy_J=(or_none(row.energy_J) or 0.0) + added_J, covered_s=covered_s)
                columns.update(integrated_s=after.integrated_s - before.integrated_s)
                # Energy from across a gap adds to the total, and says nothing of this interval's power.
                read_s = covered_s - after.bridged_s + before.bridged_s
                date_error_s = before.date_error_s + after.date_error_s
                is_dated = date_error_s <= _MAX_ROW_ERROR * read_s
                if read_s >= (_MIN_ROW_COVERAGE if is_dated else _MIN_UNDATED_ROW_COVERAGE) * row.duration_s:
                    read_J = max(added_J - after.bridged_J + before.bridged_J, 0.0)
                    columns.update(power_W=_mean_power_W(read_J, read_s, date_error_s, columns.get("sensor_power_W")))
        return row._replace(**columns)

    def trim(self, now: float, needed_s: float) -> None:
        with self.lock:
            self.power.classify(self.utilization)
            if now - self._trimmed_at > _MEMORY_S / 4:
                self._trimmed_at = now
                for track in (self.energy, self.utilization, self.power):
                    track.forget_before(now - needed_s - _MEMORY_S)


def _mean_power_W(energy_J: float, seconds: float, date_error_s: float, sensor_W: float | None) -> float:
    """Readings that may be misdated allow a range. The power sensor says where in it the truth is."""
    if sensor_W is None or math.isnan(sensor_W) or date_error_s >= seconds:
        return energy_J / seconds
    return min(max(sensor_W, energy_J / (seconds + date_error_s)), energy_J / (seconds - date_error_s))


def cut_all(histories: list[DeviceHistory], at: float) -> Cuts:
    return {history.number: history.cut(at) for history in histories}
