"""The finding that memory keeps growing."""

from collections.abc import Iterator

import numpy as np

from itwin_profile.analysis.advice import finding, whose
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_JUDGED_S
from itwin_profile.common.units import format_duration, format_number
from itwin_profile.timeline.traces import Trace

_GROWTH_PARTS = 6
_MIN_GROWTH_MIB = {"memory_used_MiB": 200, "host_memory_used_MiB": 1024}


def memory_growth(rank: RankData) -> Iterator[Finding]:
    advice = "Look for tensors that outlive their step, such as losses kept without .detach() or .item()."
    host_advice = "Look for lists and caches that grow with each step, in the trainer or its DataLoader workers."
    for stages in rank.stages:
        call, start_s = stages.call, stages.startup_s or 0.0
        for trace in call.gpus:
            if growth := _steady_growth(trace, "memory_used_MiB", start_s):
                evidence = f"{whose(rank)} memory grew steadily, {growth[0]}."
                if capacity_MiB := trace.device.get("memory_total_MiB"):
                    left_s = max(capacity_MiB - float(np.nanmax(trace["memory_used_MiB"])), 0) / growth[1]
                    evidence += f" At that rate it is full in {format_duration(left_s)}, which would end the job."
                yield finding("memory_growth", rank.rank, evidence, advice)
        if growth := _steady_growth(call.host, "host_memory_used_MiB", start_s):
            yield finding(
                "memory_growth", rank.rank, f"Rank {rank.rank}'s host memory grew steadily, {growth[0]}.", host_advice
            )


def _steady_growth(trace: Trace, column: str, start_s: float) -> tuple[str, float] | None:
    """A description and MiB per second. A rise that levels off is an allocator warming up, and not a leak."""
    rows = trace.logged & (trace["elapsed_s"] > start_s) & ~np.isnan(trace[column])
    rows[-1:] = False  # The last interval is cut short, and may repeat the reading before it.
    values, times = trace[column][rows], trace["elapsed_s"][rows]
    if len(values) < _GROWTH_PARTS or times[-1] - times[0] < MIN_JUDGED_S:
        return None
    floors = np.array([part.min() for part in np.array_split(values, _GROWTH_PARTS)])
    growth_MiB = float(floors[-1] - floors[0])
    if growth_MiB < _MIN_GROWTH_MIB[column] or np.diff(floors).min() < growth_MiB / 30:
        return None
    # The last rises must keep pace, to the very end.
    last = np.array_split(values, _GROWTH_PARTS)[-1]
    mean_rise_MiB, last_rise_MiB = growth_MiB / (_GROWTH_PARTS - 1), last[len(last) // 2 :].max() - last.min()
    if np.diff(floors)[-2:].mean() < 0.6 * mean_rise_MiB or (len(last) > 2 and last_rise_MiB < 0.25 * mean_rise_MiB):
        return None
    rate = growth_MiB / float(times[-1] - times[0]) * _GROWTH_PARTS / (_GROWTH_PARTS - 1)
    return f"from {format_number(float(values[0]))} to {format_number(float(values[-1]), 'MiB')}", rate
