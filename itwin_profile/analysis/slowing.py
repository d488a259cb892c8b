"""The finding that a job's steps get slower as it runs."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from itwin_profile.analysis.advice import at_line, finding, quote
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_JUDGED_S
from itwin_profile.common.units import format_step_time
from itwin_profile.timeline.rhythm import Stretch, step_time_s
from itwin_profile.timeline.stages import Stages
from itwin_profile.timeline.traces import Array

_PARTS = 5
_MIN_STEPS = 20
_MIN_SLOWDOWN = 1.25  # A busy machine, or a GPU that warms up, loses less.
_MIN_RISE = 0.08  # of the whole rise, from each part to the next. One jump is a change of work, and no trend.
_MIN_LINE_SHARE = 0.6  # of the added time, for a line to be named


def slowing_down(rank: RankData) -> Iterator[Finding]:
    stages = max(rank.judged, key=lambda stages: stages.call.progress.steps)
    if len(parts := _parts(stages)) < _PARTS:
        return
    times_s = np.array([step_time_s(part) for part in parts])
    if not (_rises(times_s) and _rises(times_s / [_size(part) for part in parts])):
        return
    first, last = (format_step_time(float(seconds)) for seconds in times_s[[0, -1]])
    whose = "The steps" if rank.among_peers is None else f"Rank {rank.rank}'s steps"
    evidence = f"{whose} slowed steadily from {first} to {last}, within {parts[-1][1].steps:,} steps."
    advice = (
        "Look for something that grows with each step: a list or tensor that is extended, "
        "a graph that is kept without .detach(), a hook that is registered again, or longer sequences."
    )
    if line := _growing_line(stages, parts[0], parts[-1]):
        evidence += f" Most of the added time is at {quote(rank, line)}."
    speedup = step_time_s((parts[0][0], parts[-1][1])) / float(times_s[0])
    yield at_line(finding("slowing_down", rank.rank, evidence, advice, speedup=speedup), rank, line)


def _parts(stages: Stages) -> list[Stretch]:
    """The steady state in parts of about one length."""
    stretches = stages.stretches
    if (
        len(stretches) < _PARTS
        or not stages.steady
        or stages.steady.steps < _MIN_STEPS
        or stages.steady.at < MIN_JUDGED_S
    ):
        return []
    if len(stages.steady_spans) > 1:
        return []
    marks = [stretches[0][0], *(end for _, end in stretches)]
    return list(pairwise(marks[round(index)] for index in np.linspace(0, len(stretches), _PARTS + 1)))


def _size(part: Stretch) -> float:
    """The work in one of its steps, since a batch or a sequence may grow on purpose."""
    start, end = part
    work = (end.tokens - start.tokens) or (end.samples - start.samples)
    return work / (end.steps - start.steps) if work > 0 else 1.0


def _rises(values: Array) -> bool:
    return bool(
        values[-1] >= _MIN_SLOWDOWN * values[0] and np.diff(values).min() >= _MIN_RISE * (values[-1] - values[0])
    )


def _growing_line(stages: Stages, first: Stretch, last: Stretch) -> str | None:
    """A wait for the GPU grows with the GPU's work, wherever that is launched. So only idle time names a line."""

    def host_s_per_step(part: Stretch) -> dict[str, float]:
        start, end = part
        lines = stages.call.tallies.lines(start.at, end.at).items()
        return {
            site.inside or site.location: totals.seconds / (end.steps - start.steps)
            for site, totals in lines
            if site.activity == "host" and totals.idle_s + totals.mixed_s > 0
        }

    before, after = host_s_per_step(first), host_s_per_step(last)
    added_s = {line: seconds - before.get(line, 0.0) for line, seconds in after.items()}
    line = max(added_s, key=added_s.__getitem__, default=None)
    return line if line and added_s[line] >= _MIN_LINE_SHARE * (step_time_s(last) - step_time_s(first)) else None
