"""Makes each interval's rows from the histories, and its statistics for `on_collect`."""

from typing import TYPE_CHECKING

from itwin_profile.recording.metrics import is_cumulative, logged_values
from itwin_profile.recording.samples import ABSENT, NO_DEVICE, Flag, Row, or_absent, or_none
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory

if TYPE_CHECKING:
    from itwin_profile.backends.host import HostReading


def resume_points(last_rows: list[Row], origin: float) -> dict[int, EnergyTotals]:
    """Where a dead sampler left each device's energy."""
    return {
        row.device: EnergyTotals(origin + row.elapsed_s - row.age_s, counter_J=or_none(row.counter_J))
        for row in last_rows
        if row.device != NO_DEVICE
    }


class RowMaker:
    """Carries the cumulative columns from row to row. `last_rows` are those of a previous sampler."""

    def __init__(self, origin: float, last_rows: list[Row]) -> None:
        self._origin = origin
        self._resumed_J = {row.device: row.energy_J for row in last_rows}
        self._cpu_energy_before_J = (or_none(last_rows[0].cpu_energy_J) if last_rows else None) or 0.0
        self._energy_J: dict[DeviceHistory, float] = {}

    def make(
        self, histories: list[DeviceHistory], host: "HostReading", start_s: float, end_s: float, phase: int, flags: int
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
        # Each node's exporter has its own beat. Its updates wait for the others', or a row's sum would lack GPUs.
        holds_back = not flags & Flag.FINAL and any(history.is_awaited(self._origin + end_s) for history in histories)
        rows = []
        for history in histories:
            before_J = self._energy_J.get(history, self._resumed_J.get(history.number, ABSENT))
            rows.append(
                history.fill(common._replace(device=history.number, energy_J=before_J), self._origin, holds_back)
            )
        self._energy_J = {history: row.energy_J for history, row in zip(histories, rows, strict=True)}
        return rows or [common]


def interval_statistics(rows: list[Row], histories: list[DeviceHistory], origin: float) -> dict[str, float]:
    """Power and utilisation take their extremes from every reading; the rest are read once an interval."""
    by_number = {history.number: history for history in histories}
    lows, highs = [], []
    for row in rows:
        powers, percents = [row.power_W], [row.utilization_percent]
        if history := by_number.get(row.device):
            with history.lock:
                span = (origin + row.elapsed_s - row.duration_s, origin + row.elapsed_s)
                powers += [point.power_W for point in history.power.between(*span)]
                percents += [100 * point.busy_share for point in history.utilization.between(*span)]
        lows.append(row._replace(power_W=min(powers), utilization_percent=min(percents)))
        highs.append(row._replace(power_W=max(powers), utilization_percent=max(percents)))
    return {
        key if is_cumulative(key) else f"{key}/{statistic}": value
        for statistic, interval in (("mean", rows), ("min", lows), ("max", highs))
        for key, value in logged_values([interval]).items()
    }
