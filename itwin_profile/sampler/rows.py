"""Makes each interval's rows from the histories."""

import math
from functools import reduce
from operator import or_
from statistics import fmean

from itwin_profile.backends.base import Status
from itwin_profile.backends.host import HostReading
from itwin_profile.recording.samples import ABSENT, NO_DEVICE, Flag, Row, or_absent, or_none
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.slow_gauge import SlowGauge, Stretch
from itwin_profile.units import format_duration

_MIN_ROW_COVERAGE = 0.5  # A reading of less than this share of an interval does not stand for it.
_MEAN_COLUMNS = ("sm_clock_MHz", "sm_activity_percent", "tensor_activity_percent", "dram_activity_percent")
_PEAK_COLUMNS = ("memory_used_MiB", "temperature_C")


def resume_points(last_rows: list[Row], origin: float) -> dict[int, EnergyTotals]:
    """Where a dead sampler left each device's account."""
    return {
        row.device: EnergyTotals(origin + row.elapsed_s - row.age_s, counter_J=or_none(row.counter_J))
        for row in last_rows
        if row.device != NO_DEVICE
    }


class _Account:
    """One history's totals at the end of its last row."""

    def __init__(self, history: DeviceHistory, origin: float, energy_before_J: float) -> None:
        self.history, self._origin = history, origin
        self.energy_J = energy_before_J
        self._totals: EnergyTotals | None = None
        self._busy = (0.0, 0.0)
        self._status: tuple[float, list[Status]] = (-math.inf, [])

    def fill(self, row: Row) -> Row:
        history, end = self.history, self._origin + row.elapsed_s
        with history.lock:
            if self._totals is None:
                self._totals = history.energy.totals_at(self._origin)
                self._busy = history.utilization.totals_at(max(self._origin, end - row.duration_s))
            before, after = self._totals, history.energy.totals_at(end)
            (busy_before, seen_before), self._busy = self._busy, history.utilization.totals_at(end)
        if (seen_s := self._busy[1] - seen_before) >= _MIN_ROW_COVERAGE * row.duration_s:
            row = row._replace(utilization_percent=100 * (self._busy[0] - busy_before) / seen_s)
        if before is not None and after is not None:
            self._totals, added_J = after, after.energy_J - before.energy_J
            row = row._replace(counter_J=or_absent(after.counter_J), age_s=max(end - after.at, 0))
            if (covered_s := after.covered_s - before.covered_s) > 1e-6:
                integrated_s = after.integrated_s - before.integrated_s
                self.energy_J = (or_none(self.energy_J) or 0.0) + added_J
                row = row._replace(covered_s=covered_s, integrated_s=integrated_s)
                # Energy from across a gap adds to the total, and says nothing of this interval's power.
                if (read_s := covered_s - after.bridged_s + before.bridged_s) >= _MIN_ROW_COVERAGE * row.duration_s:
                    row = row._replace(power_W=max(added_J - after.bridged_J + before.bridged_J, 0.0) / read_s)
        return row._replace(device=history.number, energy_J=self.energy_J, **self._status_columns(end))  # type: ignore[arg-type]

    def _status_columns(self, end: float) -> dict[str, float]:
        if statuses := self.history.take_statuses(end):
            self._status = (end, statuses[-1:])
        elif self.history.read_at >= end and end - self._status[0] < 1.5:
            statuses = self._status[1]  # The interval was shorter than the time between two readings.
        return _combine_statuses(statuses)


class _SlowAccount:
    """An update goes into the first row after it arrives, with its age. The rows between hold no readings."""

    def __init__(self, history: SlowGauge, origin: float, energy_before_J: float) -> None:
        self.history, self._origin = history, origin
        self.energy_J = energy_before_J
        self.covered_s = 0.0
        self.holds_back = False
        self._latest = history.resume
        self._covered_from = self._covered_until = math.nan

    def fill(self, row: Row) -> Row:
        end = self._origin + row.elapsed_s
        if stretches := [] if self.holds_back else self.history.take_stretches(end):
            self._latest = EnergyTotals(stretches[-1].at, counter_J=stretches[-1].reading.energy_J)
        # A stretch that began before the call cannot be divided between the two.
        if inside := [each for each in stretches if each.since >= self._origin]:
            row = self._add(row, inside)
        if self._latest:
            row = row._replace(counter_J=or_absent(self._latest.counter_J), age_s=max(end - self._latest.at, 0))
        if row.flags & Flag.FINAL:
            self._report_span(end)
        return row._replace(device=self.history.number, energy_J=self.energy_J)

    def _add(self, row: Row, stretches: list[Stretch]) -> Row:
        if percents := [percent for each in stretches if (percent := each.reading.utilization_percent) is not None]:
            row = row._replace(utilization_percent=min(fmean(percents), 100.0))
        if metered := [each for each in stretches if each.covered_s > 1e-6]:
            added_J, covered_s = sum(each.energy_J for each in metered), sum(each.covered_s for each in metered)
            integrated_s = sum(each.integrated_s for each in metered)
            self._covered_from = self._covered_from if self.covered_s else metered[0].since
            self._covered_until = metered[-1].at
            self.energy_J = (or_none(self.energy_J) or 0.0) + added_J
            self.covered_s += covered_s
            row = row._replace(power_W=added_J / covered_s, covered_s=covered_s, integrated_s=integrated_s)
        return row._replace(**_combine_statuses([each.status for each in stretches]))  # type: ignore[arg-type]

    def _report_span(self, end: float) -> None:
        if math.isnan(self.energy_J):
            self.history.on_incident(
                "span", "there is no energy: it takes two of the exporter's updates inside the call"
            )
        elif self.covered_s and self.covered_s < end - self._origin - 0.01:
            since = f"{format_duration(self._covered_from - self._origin)} after the start"
            since = "the first update" if self.history.resume else since
            until = f"{format_duration(end - self._covered_until)} before the end"
            self.history.on_incident("span", f"the energy covers the span from {since} to {until}")


def _combine_statuses(statuses: list[Status]) -> dict[str, float]:
    def known(sensor: str) -> list[float]:
        return [value for status in statuses if (value := getattr(status, sensor)) is not None]

    columns = {column: fmean(known(column) or [ABSENT]) for column in _MEAN_COLUMNS}
    columns.update({column: max(known(column) or [ABSENT]) for column in _PEAK_COLUMNS})
    columns["sensor_power_W"] = fmean(known("average_power_W") or [ABSENT])
    columns["throttle"] = reduce(or_, map(int, known("throttle"))) if known("throttle") else ABSENT
    return columns


class RowMaker:
    """`last_rows` are those of a dead sampler, whose cumulative columns go on."""

    def __init__(self, origin: float, last_rows: list[Row]) -> None:
        self._origin = origin
        self._energy_before_J = {row.device: row.energy_J for row in last_rows}
        self._cpu_energy_before_J = (or_none(last_rows[0].cpu_energy_J) if last_rows else None) or 0.0
        self._accounts: dict[int, _Account | _SlowAccount] = {}

    def make(
        self, histories: list[DeviceHistory], host: HostReading, start_s: float, end_s: float, phase: int, flags: int
    ) -> list[Row]:
        common = Row(
            end_s,
            duration_s=end_s - start_s,
            cpu_energy_J=self._cpu_energy_before_J + or_absent(host.cpu_energy_J),
            cpu_utilization_percent=or_absent(host.cpu_utilization_percent),
            host_memory_used_MiB=or_absent(host.memory_used_MiB),
            phase=phase,
            flags=flags,
        )
        self._accounts = {history.number: self._account(history) for history in histories}
        # Each node's exporter has its own beat. Its updates wait for the others', or a row's sum would lack GPUs.
        slow = [account for account in self._accounts.values() if isinstance(account, _SlowAccount)]
        is_partial = not flags & Flag.FINAL and any(each.history.is_awaited(self._origin + end_s) for each in slow)
        for each in slow:
            each.holds_back = is_partial
        return [account.fill(common) for account in self._accounts.values()] or [common]

    def _account(self, history: DeviceHistory) -> _Account | _SlowAccount:
        account = self._accounts.get(history.number)
        if account is not None and account.history is history:
            return account
        energy_before_J = self._energy_before_J.get(history.number, ABSENT)
        if isinstance(history, SlowGauge):
            return _SlowAccount(history, self._origin, energy_before_J)
        return _Account(history, self._origin, energy_before_J)
