"""The energy and carbon of the jobs that made one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from itwin_profile.analysis.footprint import with_prices
from itwin_profile.analysis.recorded_jobs import occupations, shared_parts
from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.summary import summarize_calls
from itwin_profile.analysis.team import Part
from itwin_profile.common.arithmetic import total, weighted_mean
from itwin_profile.errors import ConfigError, RecordingError
from itwin_profile.recording.reader import Recording
from itwin_profile.timeline.calls import load_calls


@dataclass(frozen=True)
class Emissions:
    """Each job counts once, and so does a GPU that several used at the same time."""

    summaries: list[Summary]
    regions: list[str]
    gpu_hours: float
    gpu_energy_J: float
    coverage: float
    energy_kWh: float  # of all that is counted, with the PUE
    carbon_g: float
    node_energy_J: float | None  # None unless every job has it, and no two shared a GPU


def emissions_of(recordings: list[Recording], prices: Mapping[str, Any]) -> Emissions:
    by_job = {repr([stream.identity for stream in each.streams[:1]]): each for each in recordings}
    summaries, occupied, regions = {}, [], []
    for key, recording in by_job.items():
        summary = summaries[key] = summarize_calls(recording.job_id, calls := load_calls(recording), prices)
        if summary.gpu_energy_J is None:
            raise RecordingError(f"the job {summary.job_id} has no GPU energy, so its emissions are unknown")
        if summary.footprint is None or summary.footprint.carbon_g is None:
            raise ConfigError(f"the job {summary.job_id} needs --carbon-intensity or --carbon-region for its emissions")
        occupied += occupations(key, calls)
        regions.append(with_prices(calls[-1].stream.start.settings, prices).carbon_region)

    parts = shared_parts(occupied, lambda key: load_calls(by_job[key]))
    counted = [(summary, parts.get(key, Part())) for key, summary in summaries.items()]
    footprints = [(summary.footprint, part.of_energy) for summary, part in counted if summary.footprint]
    nodes_J = [summary.node_energy_J for summary in summaries.values()]
    return Emissions(
        list(summaries.values()),
        list(dict.fromkeys(filter(None, regions))),
        sum(part.of_hours * summary.gpu_hours for summary, part in counted),
        sum(part.of_energy * (summary.gpu_energy_J or 0) for summary, part in counted),
        weighted_mean((summary.gpu_energy_coverage, summary.gpu_hours) for summary, _ in counted) or 0.0,
        sum(share * own.energy_kWh for own, share in footprints),
        sum(share * (own.carbon_g or 0) for own, share in footprints),
        None if None in nodes_J or parts else total(nodes_J),
    )
