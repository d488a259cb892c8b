"""Turns recorded intervals into the points that loggers get.

The points depend on the recording alone. A point sent twice is therefore the same point, and a
position in the series means the same to every process that delivers it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from itwin_profile.loggers.entries import Metrics
from itwin_profile.recording.events import Start
from itwin_profile.recording.journal import ByteSource
from itwin_profile.recording.samples import HEADER, NO_DEVICE, ROW_BYTES, Flag, Row, unpack_intervals
from itwin_profile.settings import Settings

ENERGY_KEY = "gpu_energy_J"
_CHUNK_BYTES = 2048 * ROW_BYTES
_Combine = Callable[[list[float]], float]

# column: (key, how the GPUs of one process combine)
_GPU_COLUMNS: dict[str, tuple[str, _Combine]] = {
    "power_W": ("gpu_power_W", sum),
    "utilization_percent": ("gpu_utilization_percent", fmean),
    "energy_J": (ENERGY_KEY, sum),
    "memory_used_MiB": ("gpu_memory_used_MiB", sum),
    "temperature_C": ("gpu_temperature_C", fmean),
    "sm_clock_MHz": ("gpu_sm_clock_MHz", fmean),
    "throttle": ("gpu_throttled", fmean),
    "sm_activity_percent": ("gpu_sm_activity_percent", fmean),
    "tensor_activity_percent": ("gpu_tensor_activity_percent", fmean),
    "dram_activity_percent": ("gpu_dram_activity_percent", fmean),
}
_HOST_COLUMNS = ("cpu_utilization_percent", "host_memory_used_MiB", "cpu_energy_J")


def is_cumulative(key: str) -> bool:
    return key.endswith(("gpu_energy_J", "cpu_energy_J")) and not key.startswith("epoch_")


def step_of(number: int, settings: Settings) -> int:
    """Whole seconds since the series began, or the point's number where points are under a second apart."""
    return number if settings.logged_interval_s < 1 else int(number * settings.logged_interval_s + 1e-6)


class PointReader:
    """Reads a sample file as it grows."""

    def __init__(self, start: Start, source: ByteSource, phase_name: Callable[[int], str | None]) -> None:
        self._start, self._settings = start, start.settings
        self._source = source
        self._phase_name = phase_name
        self._offset = len(HEADER)
        self._series_start_s = self._settings.warmup_time
        self._group: list[list[Row]] = []
        self._is_past_warmup = self._has_logged = False

    def points(self, has_ended: bool) -> Iterator[Metrics]:
        """The points that are new. `has_ended` says that nothing more will be written."""
        while intervals := self._read_chunk():
            for rows in intervals:
                has_ended |= bool(rows[0].flags & Flag.FINAL)
                if self._series_start_s == 0 or not rows[0].flags & Flag.WARMUP:
                    self._is_past_warmup = True
                    yield from self._add(rows)
        if has_ended and not self._is_past_warmup and self._series_start_s:
            self._offset, self._series_start_s = len(HEADER), 0.0  # It ended in the warm-up: log what it saw.
            yield from self.points(has_ended)
        elif has_ended and self._group:
            yield from self._close_group()

    def _read_chunk(self) -> list[list[Row]]:
        while data := self._source.read(self._offset, _CHUNK_BYTES):
            if found := list(unpack_intervals(data)):
                self._offset += found[-1][1]
                return [rows for rows, _ in found]
            if len(data) < _CHUNK_BYTES:
                break
            self._offset += _CHUNK_BYTES  # All of it damaged.
        return []

    def _interval_number(self, rows: list[Row]) -> int:
        # A warm-up that is no multiple of the interval makes the call's first interval short.
        interval_s = self._settings.probing_interval
        grid_start_s = self._series_start_s or -(-self._settings.warmup_time % interval_s)
        return max(math.ceil((rows[0].elapsed_s - grid_start_s) / interval_s - 1e-6) - 1, 0)

    def _add(self, rows: list[Row]) -> Iterator[Metrics]:
        per_point, number = self._settings.samples_per_point, self._interval_number(rows)
        if self._group and self._interval_number(self._group[0]) // per_point != number // per_point:
            yield from self._close_group()
        self._group.append(rows)
        if number % per_point == per_point - 1:
            yield from self._close_group()

    def _close_group(self) -> Iterator[Metrics]:
        group, self._group = self._group, []
        last = group[-1][0]
        values = combine(group)
        # So that sum x interval stays the energy, a last stub of an interval counts as one, or as none.
        is_stub = sum(rows[0].duration_s for rows in group) < self._settings.logged_interval_s / 2
        if is_stub and self._has_logged and last.flags & Flag.FINAL:
            values = {key: value for key, value in values.items() if is_cumulative(key)}
        if values:
            self._has_logged = True
            read_at_s = last.elapsed_s - (last.age_s if last.covered_s else 0)
            step = step_of(self._interval_number(group[0]) // self._settings.samples_per_point, self._settings)
            timestamp_ms = round((self._start.unix_time + read_at_s) * 1e3)
            yield Metrics(values, step, timestamp_ms, "time", self._phase_name(last.phase))


def combine(group: list[list[Row]]) -> dict[str, float]:
    """The logged values of one or more intervals."""
    rows = [row for interval in group for row in interval]
    devices = [row.device for row in group[-1] if row.device != NO_DEVICE]
    has_energy = any(row.covered_s or row.flags & Flag.FINAL for row in rows)
    values = {}
    for column, (key, across_devices) in _GPU_COLUMNS.items():
        each = {device: _over_time((row for row in rows if row.device == device), column) for device in devices}
        known = {device: value for device, value in each.items() if value is not None}
        if known and (has_energy or key != ENERGY_KEY):
            values[key] = across_devices(list(known.values()))
            if len(devices) > 1:
                values.update({f"gpu{device}/{key}": value for device, value in known.items()})
    for column in _HOST_COLUMNS:
        if (value := _over_time((interval[0] for interval in group), column)) is not None:
            values[column] = value
    return {key: round(value, 3) for key, value in values.items()}


def _over_time(rows: Iterable[Row], column: str) -> float | None:
    readings = [(value, row.duration_s) for row in rows if not math.isnan(value := getattr(row, column))]
    if not readings:
        return None
    if column == "throttle":
        readings = [(float(bits > 0), seconds) for bits, seconds in readings]
    total_s = sum(seconds for _, seconds in readings)
    if column.endswith("energy_J") or not total_s:
        return float(readings[-1][0])
    return float(sum(value * seconds for value, seconds in readings) / total_s)
