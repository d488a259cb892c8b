"""How a job's pace changes as it runs: a warm-up that is paid once, and cycles of steps and other work."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from itwin_profile.recording.steps import LongStep, StepMark

Stretch = tuple[StepMark, StepMark]

_SLOW = 1.3  # times the later step time
_MIN_WARM_UP_S = 1.0  # that it has cost
_WARM_UP_OVER_RECURRING = 3  # A cost that comes again, even at a third of its size, is not paid once.
_MIN_LATER_S = 1.0
_MIN_LATER_STEPS = 0.8  # of the warm-up's. A cache fills in one epoch, and the job may have only two.

_OTHER_KIND = 1.25  # Long steps whose lengths differ by this factor do different work.
_MAX_UNEVENNESS = 2.2  # Of cycles shorter than a tally, one or two may lie between the recorded ends.
_MIN_CYCLE_SHARE = 0.02  # Less work between the steps does not move a rate.


def step_time_s(stretch: Stretch) -> float:
    start, end = stretch
    return (end.at - start.at) / (end.steps - start.steps)


def warm_up_end(marks: Sequence[StepMark]) -> int:
    """The index of the mark after the slow steps with which a job began, if they never came again. Else 0."""
    stretches = list(pairwise(marks))
    if len(stretches) < 2:
        return 0
    middle = (marks[0].steps + marks[-1].steps) / 2
    later_s = float(np.median([step_time_s(stretch) for stretch in stretches if stretch[1].steps > middle]))
    runs = [list(run) for _, run in groupby(stretches, lambda stretch: step_time_s(stretch) > _SLOW * later_s)]
    if len(runs) < 2 or step_time_s(runs[0][0]) <= _SLOW * later_s:
        return 0
    first_s, *recurring_s = (
        run[-1][1].at - run[0][0].at - later_s * (run[-1][1].steps - run[0][0].steps) for run in runs[::2]
    )
    end = marks[len(runs[0])]
    is_paid_once = first_s >= max(_MIN_WARM_UP_S, _WARM_UP_OVER_RECURRING * max(recurring_s, default=0.0))
    has_enough_left = marks[-1].steps - end.steps >= _MIN_LATER_STEPS * (end.steps - marks[0].steps)
    return len(runs[0]) if is_paid_once and has_enough_left and marks[-1].at - end.at >= _MIN_LATER_S else 0


def cycle_ends(long_steps: Sequence[LongStep], first: StepMark, last: StepMark) -> list[LongStep]:
    """The longest steps that come at regular distances from `first` to `last`. Empty for a job with no cycles."""
    inside = [step for step in long_steps if first.steps < step.end.steps <= last.steps]
    for candidates in _longest_kinds(inside):
        ends = sorted(candidates, key=lambda step: step.end.steps)
        if len(ends) > 1 and _are_cycles(ends, first, last):
            return ends
    return []


def _longest_kinds(steps: Sequence[LongStep]) -> Iterator[list[LongStep]]:
    """The longest, and then ever more. One step that is far longer than all others is tried both ways."""
    ordered = sorted(steps, key=lambda step: -step.seconds)
    drops = enumerate(pairwise(ordered), 1)
    counts = [count for count, (longer, shorter) in drops if longer.seconds > _OTHER_KIND * shorter.seconds]
    for count in (*counts, len(ordered)):
        yield ordered[:count]
        if counts[:1] == [1]:
            yield ordered[1:count]


def _are_cycles(ends: list[LongStep], first: StepMark, last: StepMark) -> bool:
    distances = [after.end.steps - before.end.steps for before, after in pairwise(ends)]
    outside = max(ends[0].end.steps - first.steps, last.steps - ends[-1].end.steps)
    share = sum(step.seconds for step in ends[1:]) / (ends[-1].end.at - ends[0].end.at or np.inf)
    is_even = 0 < max(distances) <= _MAX_UNEVENNESS * min(distances)
    return is_even and outside <= max(distances) and share >= _MIN_CYCLE_SHARE
