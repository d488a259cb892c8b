"""`JobRecord`: one job in a list of many, whether it comes from a recording or from a tracker."""

import re
from typing import NamedTuple

from itwin_profile.analysis.results import Summary
from itwin_profile.common.arithmetic import total

_ARRAY_TASK = re.compile(r"(slurm-\d+)_\d+\b")


class Waste(NamedTuple):
    """One finding of a job."""

    kind: str
    location: str | None = None
    savable_gpu_hours: float | None = None


class JobRecord(NamedTuple):
    """None is unknown. Field names are the keys of `list --json`."""

    job_id: str
    name: str | None = None
    user: str | None = None
    experiment: str | None = None
    script: str | None = None
    started_at: float | None = None  # Unix time
    state: str = "complete"
    simulated: bool = False
    duration_s: float | None = None
    gpu_hours: float | None = None
    gpu_utilization_percent: float | None = None
    gpu_energy_J: float | None = None
    gpu_energy_coverage: float | None = None
    gpu_cost: float | None = None
    carbon_g: float | None = None
    idle_gpu_hours: float | None = None
    savable_gpu_hours: float | None = None
    lost_gpu_hours: float | None = None
    waste: tuple[Waste, ...] = ()
    run_id: str | None = None

    @property
    def array(self) -> str | None:
        """The Slurm array of which it is a task."""
        found = _ARRAY_TASK.match(self.job_id)
        return found[1] if found else None


def record_of(summary: Summary) -> JobRecord:
    """With no user, experiment or script, which a summary does not have."""
    waste = tuple(
        Waste(found.kind, found.edit_location or found.location, found.saved_gpu_hours) for found in summary.findings
    )
    savable = total(each.savable_gpu_hours for each in waste) or 0.0
    lost = total([summary.ending.lost_gpu_hours if summary.ending else None, summary.repeated_gpu_hours])
    return JobRecord(
        summary.job_id,
        summary.name,
        started_at=summary.started_at,
        state=summary.state,
        simulated=summary.simulated,
        duration_s=summary.duration_s,
        gpu_hours=summary.gpu_hours,
        gpu_utilization_percent=summary.gpu_utilization_percent,
        gpu_energy_J=summary.gpu_energy_J,
        gpu_energy_coverage=summary.gpu_energy_coverage,
        gpu_cost=summary.gpu_cost,
        carbon_g=summary.footprint.carbon_g if summary.footprint else None,
        idle_gpu_hours=summary.idle_gpu_hours,
        savable_gpu_hours=min(savable, summary.gpu_hours) if summary.knows_idle_time else None,
        lost_gpu_hours=lost or 0.0,
        waste=waste,
    )
