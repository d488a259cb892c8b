"""The job's total power and mean utilisation over time, with each physical GPU counted once."""

import math
from dataclasses import dataclass

import numpy as np

from itwin_profile.common.arithmetic import grouped
from itwin_profile.recording.warmup import skipped_s
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Piece, gpu_pieces, once_per_gpu, once_per_sensor, whole
from itwin_profile.timeline.traces import Array, Trace

_MIN_CELL_COVERAGE = 0.1  # A cell with fewer readings is left empty.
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
    for call in sorted(calls, key=lambda call: call.start):
        if call.start > running_until:
            groups.append([])
        groups[-1].append(call)
        running_until = max(running_until, call.end)
    return groups


def job_curves(launch: list[Call], interval_s: float, warmup_s: float = 0.0) -> Curves:
    """A cell for each `interval_s` after the warm-up, or longer cells where that would be over a million."""
    start = min(call.start for call in launch)
    end = max(call.end for call in launch)
    start += skipped_s(warmup_s, end - start, launch[0].stream.start.min_after_warmup_s)
    interval_s = max(interval_s, (end - start) / _MAX_CELLS)
    edges = start + interval_s * np.arange(max(round((end - start) / interval_s), 1) + 1)
    edges[-1] = min(edges[-1], end)
    pieces = gpu_pieces(whole(launch))
    power_sum, sensors = _sum_over(once_per_sensor(pieces), "power_W", edges)
    busy_sum, gpus = _sum_over(once_per_gpu(pieces), "utilization_percent", edges)
    with np.errstate(invalid="ignore", divide="ignore"):
        return Curves(edges, np.where(sensors > 0, power_sum, np.nan), busy_sum / gpus)


def resample(traces: list[Trace], column: str, edges: Array) -> Array:
    """The mean over each cell, of traces that show one and the same thing."""
    sums, seconds = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
    for trace in traces:
        is_known = ~np.isnan(trace[column])
        ends, values = trace["elapsed_s"][is_known], trace[column][is_known]
        lengths = np.minimum(trace.reading_s[is_known].astype(float), np.diff(ends, prepend=0.0))
        if len(ends):
            times = np.column_stack([ends - lengths, ends]).ravel()
            for into, amounts in ((sums, values * lengths), (seconds, lengths)):
                cumulative = np.cumsum(amounts)
                knots = np.column_stack([cumulative - amounts, cumulative]).ravel()
                into += np.diff(np.interp(edges - trace.start, times, knots))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(seconds > _MIN_CELL_COVERAGE * np.diff(edges), sums / seconds, np.nan)


def _sum_over(pieces: list[Piece], column: str, edges: Array) -> tuple[Array, Array]:
    """The sum over the pieces of traces that ever give `column`, and how many there are in each cell."""
    total, count = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
    middles = (edges[:-1] + edges[1:]) / 2
    for trace, own in grouped(pieces, lambda piece: piece.trace).items():
        if np.isnan(trace[column]).all():
            continue
        for piece in own:
            first, last = np.searchsorted(middles, [trace.start + piece.start_s, trace.start + piece.end_s], "right")
            total[first:last] += resample([trace], column, edges[first : last + 1])
            count[first:last] += 1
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
