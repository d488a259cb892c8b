"""Chooses how a backend's GPUs are read."""

from collections.abc import Callable

from itwin_profile.messages import Assignment
from itwin_profile.sampler.diary import Diary
from itwin_profile.sampler.energy import Totals
from itwin_profile.sampler.fleet import Fleet


def open_fleet(
    assignment: Assignment, diary: Diary, trainer_pids: Callable[[], set[int]], resume: dict[int, Totals]
) -> Fleet:
    return Fleet(assignment, diary, trainer_pids, resume)
