"""Recorded jobs in a listing: whose they are, and which of them used a GPU at the same time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from itwin_profile.analysis.gpus import summarize_gpus
from itwin_profile.analysis.job_record import JobRecord, record_of
from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.team import Part, script_name
from itwin_profile.common.arithmetic import ratio, total
from itwin_profile.recording.reader import Recording
from itwin_profile.timeline.calls import Call

_MIN_OVERLAP_S = 0.01


class Occupation(NamedTuple):
    """A time for which a job had a sensor."""

    sensor_uuid: str
    start: float
    end: float
    job: str


def recorded_job(recording: Recording, summary: Summary) -> JobRecord:
    trackers = [event for stream in recording.streams if (event := stream.last("tracker"))]
    tags = {name: value for event in trackers for name, value in event.get("source_tags", {}).items()}
    user = tags.get("mlflow.user")
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = user or recording.folder.owner()
    scripts = [tags.get("mlflow.source.name"), *(event.get("source") for event in trackers)]
    return record_of(summary)._replace(
        user=user,
        experiment=trackers[-1]["experiment_name"] if trackers else None,
        script=script_name(next(filter(None, scripts), None)),
    )


def occupations(job: str, calls: list[Call]) -> list[Occupation]:
    spans: dict[str, list[float]] = defaultdict(list)
    for call in calls:
        for trace in call.gpus:
            spans[trace.sensor_uuid] += [call.start, call.end]
    return [Occupation(sensor, min(times), max(times), job) for sensor, times in spans.items()]


def shared_parts(occupied: Iterable[Occupation], load: Callable[[str], list[Call]]) -> dict[str, Part]:
    """For the jobs that met on a GPU. They are read again, a cluster at a time, so that each GPU counts once."""
    parts = {}
    for cluster in _clusters(occupied):
        calls = [load(job) for job in cluster]
        together = summarize_gpus([call for own in calls for call in own])
        apart = [gpu for own in calls for gpu in summarize_gpus(own)]
        of_hours, of_energy = (
            ratio(*(total(getattr(gpu, name) for gpu in gpus) for gpus in (together, apart))) or 1.0
            for name in ("duration_s", "energy_J")
        )
        parts.update(dict.fromkeys(cluster, Part(of_hours, of_energy)))
    return parts


def _clusters(occupied: Iterable[Occupation]) -> Iterator[frozenset[str]]:
    clusters: dict[str, frozenset[str]] = {}
    latest: dict[str, Occupation] = {}  # for each sensor, the one that ends last so far
    for own in sorted(occupied):
        other = latest.setdefault(own.sensor_uuid, own)
        if other.job != own.job and other.end - own.start > _MIN_OVERLAP_S:
            merged = frozenset().union(*(clusters.get(job, {job}) for job in (own.job, other.job)))
            clusters.update(dict.fromkeys(merged, merged))
        latest[own.sensor_uuid] = max(other, own, key=lambda each: each.end)
    return iter(set(clusters.values()))
