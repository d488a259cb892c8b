"""Waiting that is too short or too lasting for a GPU's own power to show, from a comparison with its peers.

docs/sensors.md has the method.
"""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from itwin_profile.common.arithmetic import grouped
from itwin_profile.recording.profile import MIN_WORKING_OVER_WAITING
from itwin_profile.timeline.traces import PeerWaiting, Trace
from itwin_profile.timeline.usage import MIN_COVERAGE

if TYPE_CHECKING:
    from itwin_profile.timeline.calls import Call

_MIN_SPAN_S = 3.0
_SAME_STEPS = 0.9  # The ranks of a running job have not all told their last steps.

_MIN_POWER_DEFICIT = 0.15  # Two cards of one model differ by less at the same work, their sensors' gains included.
_MIN_REFERENCE_BUSY = 0.03
_MAX_REFERENCE_WAITING = 0.1

_MIN_TIMED_STEPS = 12
_MIN_SIZE_SPREAD = 0.05  # of the largest step's size, from step to step
_MIN_CORRELATION = 0.8
_LONG_STEP = 3  # times the median. Such a step holds other work too.


class _Draw(NamedTuple):
    """One GPU's power in a span, in parts."""

    busy_share: float
    waiting_share: float  # that its own power shows
    busy_W: float  # while it read as busy
    spinning_W: float


def waiting_for_peers(calls: "list[Call]") -> "dict[Call, PeerWaiting]":
    waits = {}
    for peers in _in_step(calls):
        start = max(call.start + (call.first_steps[-1].at if call.first_steps else 0.0) for call in peers)
        end = min(call.start + (call.progress.at or call.duration_s) for call in peers)
        if end - start < _MIN_SPAN_S:
            continue
        for call, by_power, by_sizes in zip(
            peers, _shares_by_power(peers, start, end), _shares_by_sizes(peers), strict=True
        ):
            if seconds := max(by_power, by_sizes) * (end - start):
                waits[call] = PeerWaiting(start - call.start, end - call.start, seconds, by_sizes > by_power)
    return waits


def _in_step(calls: "list[Call]") -> "list[list[Call]]":
    """The groups of calls that trained together, each on one GPU of its own."""
    earlier: Counter[tuple[int, int]] = Counter()

    def group_of(call: "Call") -> tuple[int, int, int]:
        rank, size = call.rank or 0, call.stream.start.rank.world_size
        earlier[rank, size] += 1
        return rank - call.stream.global_rank, size, earlier[rank, size]

    ranks = [call for call in calls if call.rank is not None and call.stream.start.rank.world_size > 1]
    found = []
    for peers in grouped(ranks, group_of).values():
        steps = [call.progress.steps for call in peers]
        gpus = {trace.uuid for call in peers for trace in call.gpus if not trace.device["shared"]}
        has_own_gpus = len(gpus) == len(peers) and all(len(call.gpus) == 1 for call in peers)
        if len(peers) > 1 and has_own_gpus and min(steps) >= _SAME_STEPS * max(steps) > 0:
            found.append(peers)
    return found


def _shares_by_power(peers: "list[Call]", start: float, end: float) -> list[float]:
    """The GPU that draws most while it is busy waits least, and so shows what the work draws."""
    traces, nothing = [call.gpus[0] for call in peers], [0.0] * len(peers)
    draws = [draw for trace in traces if (draw := _draw(trace, start - trace.start, end - trace.start))]
    if (
        len(draws) < len(peers)
        or len({(trace.device["name"], trace.device.get("power_limit_W")) for trace in traces}) > 1
    ):
        return nothing
    reference = max(draws, key=lambda draw: draw.busy_W * (draw.busy_share >= _MIN_REFERENCE_BUSY))
    if (
        reference.waiting_share > _MAX_REFERENCE_WAITING
        or reference.busy_W < MIN_WORKING_OVER_WAITING * reference.spinning_W
    ):
        return nothing
    working_W = reference.busy_W
    return [
        draw.busy_share * min((working_W - draw.busy_W) / (working_W - draw.spinning_W), 1.0)
        if draw.busy_W < (1 - _MIN_POWER_DEFICIT) * working_W and draw.spinning_W < working_W
        else 0.0
        for draw in draws
    ]


def _draw(trace: Trace, start_s: float, end_s: float) -> _Draw | None:
    """None for a throttled GPU, which draws less although it is the slow one."""
    usage, limit_W = trace.usage(start_s, end_s), trace.device.get("default_power_limit_W")
    levels = trace.profile.power.idle_and_spinning_W(limit_W)
    if (
        levels is None
        or min(usage.energy_coverage, usage.busy_coverage) < MIN_COVERAGE
        or (trace["throttle"] > 0).any()
    ):
        return None
    idle_W, spinning_W = levels
    busy_share, mean_W = usage.busy_s / usage.busy_covered_s, usage.energy_J / usage.energy_covered_s
    busy_W = (mean_W - idle_W * (1 - busy_share)) / max(busy_share, _MIN_REFERENCE_BUSY)
    return _Draw(busy_share, usage.waiting_s / usage.gpu_s, min(busy_W, limit_W or busy_W), spinning_W)


def _shares_by_sizes(peers: "list[Call]") -> list[float]:
    """Where a step lasts as long as its largest batch takes, a rank with a smaller one waits for the difference."""
    count, nothing = min(len(call.step_sizes) for call in peers), [0.0] * len(peers)
    sizes, seconds = np.array([call.step_sizes[:count] for call in peers]).transpose(2, 0, 1)
    is_timed = seconds.any(axis=0)
    if is_timed.sum() < _MIN_TIMED_STEPS:
        return nothing
    sizes, seconds = sizes[:, is_timed], seconds[:, is_timed].sum(axis=0) / (seconds[:, is_timed] > 0).sum(axis=0)
    is_usual = seconds < _LONG_STEP * np.median(seconds)
    sizes, seconds = sizes[:, is_usual], seconds[is_usual]
    largest = sizes.max(axis=0)
    if largest.std() <= _MIN_SIZE_SPREAD * largest.mean() or not seconds.std():
        return nothing
    if np.corrcoef(largest, seconds)[0, 1] < _MIN_CORRELATION:
        return nothing
    seconds_per_MiB = np.polyfit(largest, seconds, 1)[0]
    return [min(float(seconds_per_MiB * (largest - own).sum() / seconds.sum()), 1.0) for own in sizes]
