"""One rank's totals for the whole call, for its closing line and its run's tags."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from itwin_profile.common.units import format_duration, format_energy, format_percent
from itwin_profile.recording.files import FileSource
from itwin_profile.recording.samples import (
    FULL_COVERAGE,
    HEADER,
    NO_DEVICE,
    ROW_FORMAT,
    Flag,
    Row,
    energy_method,
    or_none,
)
from itwin_profile.recording.warmup import skipped_s

_MIN_WAITING_SHARE = 0.05


@dataclass
class _DeviceTotals:
    """One GPU's sums."""

    energy_J: float | None = None
    covered_s: float = 0.0
    integrated_s: float = 0.0
    busy_s: float = 0.0  # after the warm-up
    busy_covered_s: float = 0.0
    warmup_busy_s: float = 0.0
    warmup_busy_covered_s: float = 0.0


class CallTotals:
    """Sums the rows as they are written."""

    def __init__(self) -> None:
        self._devices: dict[int, _DeviceTotals] = {}  # those in the last interval
        self._warmup_s = 0.0

    @classmethod
    def resume(cls, profile: dict[str, Any], samples: Path) -> "CallTotals":
        """Continue a previous sampler's totals: those in its last profile, and the rows that it wrote after that."""
        totals, saved = cls(), profile.get("call", {})
        totals._devices = {int(number): _DeviceTotals(**each) for number, each in saved.get("devices", {}).items()}
        totals._warmup_s = saved.get("warmup_s", 0.0)
        offset = saved.get("sample_bytes") or len(HEADER)
        for rows, _ in ROW_FORMAT.intervals(FileSource(samples), offset):
            totals.add(rows)
        return totals

    def snapshot(self, sample_bytes: int) -> dict[str, Any]:
        devices = {number: asdict(each) for number, each in self._devices.items()}
        return {"call": {"sample_bytes": sample_bytes, "warmup_s": self._warmup_s, "devices": devices}}

    def add(self, rows: list[Row]) -> None:
        is_warmup = bool(rows[0].flags & Flag.WARMUP)
        self._warmup_s = rows[0].elapsed_s if is_warmup else self._warmup_s
        if rows[0].device == NO_DEVICE:
            return
        self._devices = {row.device: self._devices.get(row.device) or _DeviceTotals() for row in rows}
        for row, totals in zip(rows, self._devices.values(), strict=True):
            totals.energy_J = or_none(row.energy_J)
            totals.covered_s += row.covered_s
            totals.integrated_s += row.integrated_s
            if (percent := or_none(row.utilization_percent)) is not None and is_warmup:
                totals.warmup_busy_s += percent / 100 * row.duration_s
                totals.warmup_busy_covered_s += row.duration_s
            elif percent is not None:
                totals.busy_s += percent / 100 * row.duration_s
                totals.busy_covered_s += row.duration_s

    def add_idle_start(self, device: int, idle_s: float) -> None:
        """For a GPU that was chosen late. Once it has a row, this does nothing."""
        warmup_s = min(max(idle_s, 0.0), self._warmup_s)
        totals = _DeviceTotals(warmup_busy_covered_s=warmup_s, busy_covered_s=max(idle_s - warmup_s, 0.0))
        self._devices.setdefault(device, totals)

    @property
    def energy_method(self) -> str:
        return energy_method(self._sum("covered_s"), self._sum("integrated_s"))

    def energy_coverage(self, duration_s: float) -> float:
        return min(self._sum("covered_s") / (duration_s * max(len(self._metered), 1)), 1.0)

    def tags(self, duration_s: float) -> dict[str, str]:
        coverage = {"gpu_energy_coverage": f"{self.energy_coverage(duration_s):.3f}"} if self._metered else {}
        return {"gpu_energy_method": self.energy_method, **coverage}

    def brief(self, duration_s: float, waiting_s: float) -> str:
        """The figures in one line, each with its coverage where that is partial."""
        parts = [format_duration(duration_s)]
        if self._metered:
            coverage = self.energy_coverage(duration_s)
            how = self.energy_method + (f", covering {coverage:.0%} of the call" if coverage < FULL_COVERAGE else "")
            parts.append(f"{format_energy(sum(self._metered))} of GPU energy ({how})")
        busy_s, seen_s = self._sum("busy_s"), self._sum("busy_covered_s")
        if not (skipped := skipped_s(self._warmup_s, duration_s)):
            busy_s, seen_s = busy_s + self._sum("warmup_busy_s"), seen_s + self._sum("warmup_busy_covered_s")
        if seen_s:
            coverage = seen_s / ((duration_s - skipped) * len(self._devices))
            partial = f" (covering {coverage:.0%})" if coverage < FULL_COVERAGE else ""
            parts.append(
                f"{format_percent(100 * busy_s / seen_s)} utilisation{' after the warm-up' * bool(skipped)}{partial}"
            )
        if waiting_s >= _MIN_WAITING_SHARE * duration_s:
            parts.append(f"{format_duration(waiting_s)} of it waiting at idle power")
        return ", ".join(parts)

    @property
    def _metered(self) -> list[float]:
        return [each.energy_J for each in self._devices.values() if each.energy_J is not None]

    def _sum(self, field: str) -> float:
        return float(sum(getattr(each, field) for each in self._devices.values()))
