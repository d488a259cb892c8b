"""The one table of metrics: each one's column, key and unit, and how it reduces over time and over GPUs.

To add one, give it a field in `backends.base.Status`, a column in `samples.Row`, and a line at the end here,
since `export` writes its columns in this order.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from itwin_profile.common.units import mean
from itwin_profile.recording.samples import NO_DEVICE, Flag, Row
from itwin_profile.recording.steps import StepMark


class Metric(NamedTuple):
    """One measured quantity."""

    column: str  # of `samples.Row`
    key: str | None  # for loggers and exports; None for one that is only recorded
    meaning: str = ""
    over_time: str = "mean"  # when readings share a row: "mean", "peak", "any" of its bits, or "last" if cumulative
    over_gpus: Callable[[list[float]], float] | None = mean  # None for a metric of the host
    status_field: str | None = None  # of `backends.base.Status`, where it comes from there

    @property
    def unit(self) -> str:
        return self.column.rpartition("_")[2]


def _status(column: str, meaning: str, over_time: str = "mean", over_gpus: Any = mean) -> Metric:
    return Metric(column, f"gpu_{column}", meaning, over_time, over_gpus, column)


def _host(column: str, meaning: str, over_time: str = "mean") -> Metric:
    return Metric(column, column, meaning, over_time, None)


ENERGY_KEY = "gpu_energy_J"
METRICS = (
    Metric("power_W", "gpu_power_W", "Power of the rank's GPUs, as the mean of the last interval.", over_gpus=sum),
    Metric("utilization_percent", "gpu_utilization_percent", "Share of the last interval in which a kernel ran."),
    Metric("energy_J", ENERGY_KEY, "Energy that the rank's GPUs have used.", "last", sum),
    _status("memory_used_MiB", "Memory in use on the rank's GPUs.", "peak", sum),
    _status("temperature_C", "Mean temperature of the rank's GPUs.", "peak"),
    _status("sm_clock_MHz", "Mean SM clock of the rank's GPUs."),
    _status("sm_activity_percent", "Share of the SMs that were active."),
    _status("tensor_activity_percent", "Activity of the tensor cores."),
    _status("dram_activity_percent", "Share of the memory bandwidth in use."),
    _host("cpu_utilization_percent", "CPU use of the trainer and its children, in cores."),
    _host("host_memory_used_MiB", "Memory of the trainer and its children.", "peak"),
    _host("cpu_energy_J", "Energy that the node's CPU packages have used.", "last"),
    Metric("throttle", "gpu_throttled", "Share of the time that the GPUs were throttled.", "any", mean, "throttle"),
    Metric("sensor_power_W", None, status_field="average_power_W"),
)
# The pace of a rank's steps comes from the trainer, and is logged against the number of steps.
PACE_AXIS = "steps"
PACE_KEYS = ("gpu_step_time_s", "gpu_samples_per_s", "gpu_tokens_per_s")

_CUMULATIVE_KEYS = {metric.key for metric in METRICS if metric.over_time == "last"}


def is_cumulative(key: str) -> bool:
    return key.rpartition("/")[2] in _CUMULATIVE_KEYS


def pace_values(start: StepMark, end: StepMark) -> dict[str, float]:
    """The mean step time and the throughput between two steps, as far as they are known."""
    seconds = end.at - start.at
    values = (
        seconds / (end.steps - start.steps),
        (end.samples - start.samples) / seconds,
        (end.tokens - start.tokens) / seconds,
    )
    return {key: float(f"{value:.5g}") for key, value in zip(PACE_KEYS, values, strict=True) if value > 0}


def status_columns(statuses: Sequence[Any]) -> dict[str, Any]:
    """The columns of one row, from the statuses that were read in its interval."""
    reducers: dict[str, Any] = {"mean": mean, "peak": max, "any": lambda bits: reduce(or_, map(int, bits))}
    columns = {}
    for metric in METRICS:
        values = [getattr(status, metric.status_field) for status in statuses] if metric.status_field else []
        if known := [value for value in values if value is not None]:
            columns[metric.column] = reducers[metric.over_time](known)
    return columns


def logged_values(intervals: list[list[Row]]) -> dict[str, float]:
    """What loggers get for one or more intervals: the mean over them, or a cumulative metric's last value."""
    rows = [row for interval in intervals for row in interval]
    by_gpu = {last.device: [row for row in rows if row.device == last.device] for last in intervals[-1]}
    by_gpu.pop(NO_DEVICE, None)
    has_new_energy = any(row.covered_s or row.flags & Flag.FINAL for row in rows)
    values = {}
    for metric in METRICS:
        if metric.key is None or (metric.key == ENERGY_KEY and not has_new_energy):
            continue
        owners = by_gpu if metric.over_gpus else {NO_DEVICE: [interval[0] for interval in intervals]}
        if known := {gpu: value for gpu, own in owners.items() if (value := _over_time(own, metric)) is not None}:
            values[metric.key] = (metric.over_gpus or sum)(list(known.values()))
            if len(owners) > 1:
                values.update({f"gpu{gpu}/{metric.key}": value for gpu, value in known.items()})
    return {key: round(value, 3) for key, value in values.items()}


def _over_time(rows: list[Row], metric: Metric) -> float | None:
    readings = [(value, row.duration_s) for row in rows if not math.isnan(value := getattr(row, metric.column))]
    if metric.over_time == "any":
        readings = [(float(bits > 0), seconds) for bits, seconds in readings]
    if len(readings) < 2 or metric.over_time == "last":
        return float(readings[-1][0]) if readings else None
    return float(sum(value * seconds for value, seconds in readings) / sum(seconds for _, seconds in readings))
