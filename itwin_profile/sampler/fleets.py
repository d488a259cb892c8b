"""Chooses how a backend's GPUs are read."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from itwin_profile.messages import Assignment
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.diary import Diary
from itwin_profile.sampler.fleet import Fleet

if TYPE_CHECKING:
    from itwin_profile.sampler.dcgm_fleet import DCGMFleet


def open_fleet(
    assignment: Assignment,
    diary: Diary,
    trainer_pids: Callable[[], set[int]],
    resume: dict[int, EnergyTotals],
    profile: dict[str, Any],
) -> "Fleet | DCGMFleet":
    if assignment.settings.backend == "dcgm":
        from itwin_profile.sampler.dcgm_fleet import DCGMFleet

        return DCGMFleet(assignment, diary, resume)
    return Fleet(assignment, diary, trainer_pids, resume, profile)
