"""What a job's memory did: its peaks, and the finding that it keeps growing."""

from collections.abc import Iterator

import numpy as np

from itwin_profile.analysis.advice import finding, whose
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_JUDGED_S
from itwin_profile.common.arithmetic import grouped
from itwin_profile.common.units import format_number
from itwin_profile.recording.steps import StepRecord
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.growth import MIN_GPU_GROWTH_MIB, Growth, min_host_growth_MiB, steady_growth
from itwin_profile.timeline.traces import Trace

GPU_LEAK_ADVICE = "Look for tensors that outlive their step, such as losses kept without .detach() or .item()."
HOST_LEAK_ADVICE = "Look for lists and caches that grow with each step, in the trainer or its DataLoader workers."

_MIN_HELD_GROWTH = 1.5  # times what it held between its first steps


def memory_growth(rank: RankData) -> Iterator[Finding]:
    for call in rank.calls:
        for trace in call.gpus:
            if growth := _growth(call, trace, "memory_used_MiB", MIN_GPU_GROWTH_MIB, MIN_JUDGED_S):
                evidence = f"{whose(rank)} memory grew steadily, {growth}."
                if capacity_MiB := trace.device.get("memory_total_MiB"):
                    evidence += f" {growth.forecast(capacity_MiB)}"
                yield finding("memory_growth", rank.rank, evidence, GPU_LEAK_ADVICE)
        if growth := host_growth(call, MIN_JUDGED_S):
            evidence = f"Rank {rank.rank}'s host memory grew steadily, {growth}."
            if (limit_MiB := _host_limit_MiB(call)) and call.stream.start.rank.world_size == 1:
                evidence += f" {growth.forecast(limit_MiB)}"
            yield finding("memory_growth", rank.rank, evidence, HOST_LEAK_ADVICE)


def host_growth(call: Call, min_seconds: float = 0.0) -> Growth | None:
    """Memory that the process had reserved, and only fills, is no leak."""
    growth = _growth(call, call.host, "host_memory_used_MiB", min_host_growth_MiB(_host_limit_MiB(call)), min_seconds)
    events = [event for event in call.stream.events("memory") if event.get("host_reserved_MiB")]
    before = sum(event["elapsed_s"] <= _training_start_s(call) for event in events)
    reserved_MiB = [event["host_reserved_MiB"] for event in events[max(before - 1, 0) :]]
    return None if growth and growth.only_fills(reserved_MiB) else growth


def gpu_growth(call: Call) -> str | None:
    """For a job that has run out of it. What torch held between steps tells it even within a few seconds."""
    times = StepRecord.from_profile(call.stream.profile).gpu_times
    if times and len(times.held_MiB) == 2:
        first_MiB, last_MiB = times.held_MiB
        if last_MiB >= max(_MIN_HELD_GROWTH * first_MiB, first_MiB + MIN_GPU_GROWTH_MIB):
            return f"from {format_number(first_MiB)} to {format_number(last_MiB, 'MiB')} between steps"
    growths = (_growth(call, trace, "memory_used_MiB", MIN_GPU_GROWTH_MIB, 0.0) for trace in call.gpus)
    return next((f"steadily, {growth}" for growth in growths if growth), None)


def peak_host_MiB(calls: list[Call]) -> float | None:
    """Of the fullest node: the sum of its ranks' peaks, each with its workers."""

    def peak_MiB(own: list[Call]) -> float:
        return max(float(np.fmax.reduce(call.host["host_memory_used_MiB"], initial=0)) for call in own)

    by_host = grouped(calls, lambda call: call.stream.start.host).values()
    peaks_MiB = (sum(map(peak_MiB, grouped(on_host, lambda call: call.rank).values())) for on_host in by_host)
    return max(peaks_MiB, default=0.0) or None


def _host_limit_MiB(call: Call) -> float | None:
    return (call.stream.last("memory") or {}).get("host_limit_MiB")


def _training_start_s(call: Call) -> float:
    return call.first_steps[-1].at if call.first_steps else 0.0


def _growth(call: Call, trace: Trace, column: str, min_MiB: float, min_seconds: float) -> Growth | None:
    rows = (trace["elapsed_s"] > _training_start_s(call)) & (trace[column] > 0)
    rows[-1:] = False  # The last interval is cut short, and may repeat the reading before it.
    times_s = trace["elapsed_s"][rows].tolist()
    if not times_s or times_s[-1] - times_s[0] < min_seconds:
        return None
    return steady_growth(times_s, trace[column][rows].tolist(), min_MiB)
