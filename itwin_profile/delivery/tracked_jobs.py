"""A job's record as its run in MLflow holds it: how it is written, and how it is read from any release's run."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress

from itwin_profile.analysis.job_record import JobRecord, Waste
from itwin_profile.analysis.results import ending_state
from itwin_profile.analysis.team import Ledger, script_name
from itwin_profile.common.retry import RefusedError
from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.loggers.entries import SIMULATED_TAG
from itwin_profile.loggers.mlflow.client import Client, Point, Run, search
from itwin_profile.loggers.mlflow.runs import JOB_TAG, RANK_TAG
from itwin_profile.loggers.mlflow.target import USER_TAG

METHOD_TAG = "job_gpu_energy_method"  # Every release has written it with a job's totals, and never with a trial's.
ENDING_TAG = "job_ending"
WASTE_TAG = "itwin_profile.waste"
# The metric of each of a record's fields.
METRIC_KEYS = {
    "gpu_energy_J": "job_gpu_energy_J",
    "gpu_energy_coverage": "job_gpu_energy_coverage",
    "gpu_hours": "job_gpu_hours",
    "gpu_utilization_percent": "job_mean_gpu_utilization_percent",
    "carbon_g": "job_carbon_g",
    "gpu_cost": "job_gpu_cost",
    "idle_gpu_hours": "job_idle_gpu_hours",
    "savable_gpu_hours": "job_savable_gpu_hours",
    "lost_gpu_hours": "job_lost_gpu_hours",
}
_STATES = {"FINISHED": "complete", "FAILED": "failed", "KILLED": "killed"}
_MAX_TAGGED_WASTE = 5  # A tag is short.


def waste_tag(record: JobRecord) -> dict[str, str]:
    return {WASTE_TAG: json.dumps(record.waste[:_MAX_TAGGED_WASTE], separators=(",", ":"))}


def read_jobs(client: Client, experiment_names: list[str], since: float, until: float) -> Iterator[tuple[Run, str]]:
    """Each run that is a job's, with its experiment's name. Those that have a job's id come first."""
    names = client.experiment_names()
    for name in set(experiment_names) - set(names.values()):
        raise ConfigError(f"the tracker has no experiment '{name}'. {did_you_mean(name, list(names.values()))}")
    experiments = [number for number, name in names.items() if not experiment_names or name in experiment_names]
    times = f" and attributes.start_time >= {int(1e3 * since)}" if since else ""
    times += f" and attributes.start_time < {math.ceil(1e3 * until)}" if math.isfinite(until) else ""
    for run in search(client, experiments, f"tags.`{JOB_TAG}` LIKE '%'{times}"):
        if _job_id(run) and RANK_TAG not in run.tags:
            yield run, names.get(run.experiment_id, run.experiment_id)
    for run in _users_own_runs(client, experiments, times):
        if METHOD_TAG in run.tags and JOB_TAG not in run.tags:
            yield run, names.get(run.experiment_id, run.experiment_id)


def add_tracked_job(ledger: Ledger, run: Run, record: JobRecord) -> None:
    """A job's totals may stand in two runs: ours and the script's own, or after `sync` in two experiments."""
    point = _latest(run, "job_gpu_hours") or _latest(run, "job_gpu_energy_J")
    totals = f"{point.value!r} {point.step} {point.timestamp_ms}" if point else run.run_id
    if _job_id(run):
        ledger.add(f"{totals} of {record.job_id}", record)
    elif not ledger.has_key_with(f"{totals} of "):
        ledger.add(run.run_id, record)


def record_of_run(run: Run, experiment: str) -> JobRecord:
    points = {name: _latest(run, key) for name, key in METRIC_KEYS.items()}
    figures = {name: point.value for name, point in points.items() if point and math.isfinite(point.value)}
    state = _STATES.get(run.status, "running")
    if "lost_gpu_hours" not in figures and state == "complete" and "job_restarts" not in run.tags:
        figures["lost_gpu_hours"] = 0.0
    if (ending := run.tags.get(ENDING_TAG, "none")) != "none":
        state = ending_state(ending, is_failure=state != "killed")
    return JobRecord(
        _job_id(run) or run.run_id,
        run.tags.get("mlflow.runName"),
        run.tags.get(USER_TAG),
        experiment,
        script_name(run.tags.get("mlflow.source.name")),
        run.start_ms / 1e3,
        state,
        SIMULATED_TAG in run.tags,
        (run.end_ms - run.start_ms) / 1e3 if run.end_ms else None,
        waste=_waste(run),
        run_id=run.run_id,
    )._replace(**figures)  # type: ignore[arg-type]


def _users_own_runs(client: Client, experiments: list[str], times: str) -> Iterator[Run]:
    """A single process writes its totals into the user's run, which gets no id of ours."""
    query = f"tags.{METHOD_TAG} LIKE '%'{times}"
    try:
        yield from search(client, experiments, f"{query} and tags.`{JOB_TAG}` IS NULL")
    except RefusedError:  # An older server lacks that test.
        yield from search(client, experiments, query)


def _job_id(run: Run) -> str | None:
    """A run that turned out to be one trial of a job has given its id back."""
    return None if run.tags.get(JOB_TAG) == "none" else run.tags.get(JOB_TAG)


def _latest(run: Run, key: str) -> Point | None:
    """Under any `metric_prefix`."""
    return run.latest.get(key) or next((point for name, point in run.latest.items() if name.endswith(key)), None)


def _waste(run: Run) -> tuple[Waste, ...]:
    with suppress(KeyError, ValueError, TypeError):  # It is from an earlier release, or the tracker has cut it short.
        listed = json.loads(run.tags[WASTE_TAG])
        return tuple(Waste(str(kind), line and str(line), hours and float(hours)) for kind, line, hours in listed)
    return tuple(Waste(kind) for kind in run.tags.get("gpu_findings", "none").split(", ") if kind != "none")
