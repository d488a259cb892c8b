"""The job's total power and mean utilisation over time, with each physical GPU counted once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from itwin_profile.analysis.traces import Array, Call, Trace, grouped
from itwin_profile.recording.warmup import skipped_s

_MAX_CELLS = 10**6


@dataclass(frozen=True)
class Curves:
    """One value per cell between `edges`, which are Unix times. NaN where a running GPU gave nothing."""

    edges: Array
    power_W: Array
    utilization_percent: Array


def launches(calls: list[Call]) -> list[list[Call]]:
    """Calls that overlap in time belong together. A resumed job has several such groups."""
    groups: list[list[Call]] = []
    running_until = -math.inf
    for call in sorted(calls, key=lambda call: call.host.start):
        if call.host.start > running_until:
            groups.append([])
        groups[-1].append(call)
        running_until = max(running_until, call.host.start + call.duration_s)
    return groups


def job_curves(launch: list[Call], interval_s: float, warmup_s: float = 0.0) -> Curves:
    """A cell for each `interval_s` after the warm-up, or longer cells where that would be over a million."""
    start = min(call.host.start for call in launch)
    end = max(call.host.start + call.duration_s for call in launch)
    start += skipped_s(warmup_s, end - start, launch[0].stream.start.min_after_warmup_s)
    interval_s = max(interval_s, (end - start) / _MAX_CELLS)
    edges = start + interval_s * np.arange(max(round((end - start) / interval_s), 1) + 1)
    edges[-1] = min(edges[-1], end)
    traces = [trace for call in launch for trace in call.gpus]
    power_sum, sensors = _sum_over(traces, "power_W", lambda trace: trace.sensor_uuid, edges)
    busy_sum, gpus = _sum_over(traces, "utilization_percent", lambda trace: str(trace.device["uuid"]), edges)
    with np.errstate(invalid="ignore", divide="ignore"):
        return Curves(edges, np.where(sensors > 0, power_sum, np.nan), busy_sum / gpus)


def resample(traces: list[Trace], column: str, edges: Array) -> Array:
    """The mean over each cell, of traces that show one and the same thing."""
    sums, seconds = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
    for trace in traces:
        is_known = ~np.isnan(trace[column])
        ends, values = trace["elapsed_s"][is_known], trace[column][is_known]
        lengths = trace["duration_s"]
        if "longest_pause_s" in trace.device:  # A slow source's reading stands for all the time since its last.
            lengths = np.maximum(lengths, trace["covered_s"])
        lengths = np.minimum(lengths[is_known].astype(float), np.diff(ends, prepend=0.0))
        if len(ends):
            times = np.column_stack([ends - lengths, ends]).ravel()
            for into, amounts in ((sums, values * lengths), (seconds, lengths)):
                cumulative = np.cumsum(amounts)
                knots = np.column_stack([cumulative - amounts, cumulative]).ravel()
                into += np.diff(np.interp(edges - trace.start, times, knots))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(seconds > 0.1 * np.diff(edges), sums / seconds, np.nan)


def _sum_over(traces: list[Trace], column: str, identity: Callable[[Trace], str], edges: Array) -> tuple[Array, Array]:
    """The sum over the distinct things that ever give `column`, and how many were running in each cell."""
    total, count = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
    middles = (edges[:-1] + edges[1:]) / 2
    for same in grouped((trace for trace in traces if not np.isnan(trace[column]).all()), identity).values():
        is_running = np.any(
            [(trace.start <= middles) & (middles <= trace.start + trace.duration_s) for trace in same], axis=0
        )
        total += np.where(is_running, resample(same, column, edges), 0.0)
        count += is_running
    return total, count


def thin(times: Array, values: Array, max_points: int) -> tuple[Array, Array]:
    """Keep each stretch's lowest and highest point, so that no peak vanishes."""
    if len(values) <= max_points:
        return times, values
    size = math.ceil(2 * len(values) / max_points)
    table = np.pad(values.astype(float), (0, -len(values) % size), constant_values=np.nan).reshape(-1, size)
    lows, highs = np.nan_to_num(table, nan=np.inf).argmin(axis=1), np.nan_to_num(table, nan=-np.inf).argmax(axis=1)
    firsts = np.arange(len(table)) * size
    kept = np.unique(np.r_[firsts + lows, firsts + highs])
    return times[kept], values[kept]
