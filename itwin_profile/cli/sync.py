"""`sync`: uploads what MLflow lacks of a job."""

import os
import time
from typing import TYPE_CHECKING, Annotated

import typer

from itwin_profile.cli.options import Job, job_path, open_job, tracker_errors
from itwin_profile.common.log import log_error, warn
from itwin_profile.common.paths import own_command
from itwin_profile.common.redaction import redact
from itwin_profile.common.units import format_ranks
from itwin_profile.errors import ConfigError, ProfileError, RecordingError

if TYPE_CHECKING:
    from itwin_profile.recording.reader import Recording

_SILENCE_S = 6.0  # A sampler writes at least this often, apart from a long probing_interval.
_MAX_NAMED_JOBS = 5


def sync(
    job: Job = None,
    tracking_uri: Annotated[str | None, typer.Option(help="The MLflow tracker; by default the job's own.")] = None,
    experiment_name: Annotated[
        str | None, typer.Option(help="The experiment, for a job recorded with no tracker.")
    ] = None,
    every_job: Annotated[bool, typer.Option("--all", help="Deliver every job of the savedir.")] = False,
) -> None:
    """Upload a job's unsent samples and its totals to MLflow. Safe to repeat."""
    from itwin_profile.recording.reader import job_folders

    path = job_path(job)
    folders = job_folders(path) if path.is_dir() else []
    if every_job and folders:
        failed = [folder.name for folder in folders if not _try_to_sync(str(folder), tracking_uri, experiment_name)]
        if failed:
            raise ProfileError(f"{len(failed)} of {len(folders)} jobs were not delivered: {_some(failed)}")
        return
    with open_job(job) as recording:
        _sync(recording, tracking_uri, experiment_name)
    if others := [folder.name for folder in folders if folder != recording.folder]:
        command = own_command("sync", "--all", path)
        warn(f"that was the newest job. The savedir also has {_some(others)}; to deliver them too: {command}")


def suggest_sync(recording: "Recording") -> None:
    """A job that was killed with its samplers could not end its runs, or write its totals."""
    if any(stream.outcome is None and stream.last("tracker") and not stream.is_live for stream in recording.calls):
        command = own_command("sync", recording.folder)
        warn(
            f"the job was killed whole, so MLflow may show it as running and lack its totals; to repair that: {command}"
        )


def _try_to_sync(job: str, tracking_uri: str | None, experiment_name: str | None) -> bool:
    try:
        with open_job(job) as recording:
            _sync(recording, tracking_uri, experiment_name)
    except ProfileError as error:
        log_error("cannot deliver a job", error)
        warn(f"{os.path.basename(job)}: {error}")
        return False
    return True


def _sync(
    recording: "Recording", tracking_uri: str | None, experiment_name: str | None, seeks_copies: bool = True
) -> None:
    from rich.progress import Progress

    from itwin_profile.delivery.finalize import JobFinalizer, recorded_target
    from itwin_profile.loggers.mlflow.target import absolute_uri
    from itwin_profile.recording.copies import fuller_copies
    from itwin_profile.recording.reader import Recording, read_streams
    from itwin_profile.views.terminal import make_console

    if not recording.streams:
        raise RecordingError(f"{recording.folder} has nothing to deliver")
    for folder in (
        fuller_copies(recording) if seeks_copies else ()
    ):  # First, so that what is cut off here is not taken for killed.
        _sync(Recording(folder, read_streams(folder)), tracking_uri, experiment_name, seeks_copies=False)
    recorded = recorded_target(recording.streams)
    if not (uri := tracking_uri or (recorded and recorded.tracking_uri) or os.environ.get("MLFLOW_TRACKING_URI")):
        raise ConfigError("this job was recorded without a tracker: give --tracking-uri, or set MLFLOW_TRACKING_URI")
    silence_s = _find_silence_s(recording)
    with tracker_errors(uri := absolute_uri(uri)), Progress(console=make_console(stderr=True)) as bar:
        task = bar.add_task("delivering", total=len({stream.global_rank for stream in recording.streams}) + 1)
        finalizer = JobFinalizer(recording.folder, None, uri, warn, experiment_name, silence_s)
        finalizer.deliver_totals(on_rank=lambda: bar.advance(task))
        finalizer.deliver_artifacts()
        bar.advance(task)
    run_id = finalizer.runs.job.run_id
    print(f"Delivered {finalizer.exported_entries:,} new entries to {redact(uri)}. The job is runs:/{run_id}")
    if missing := finalizer.missing_ranks:
        warn(
            f"MLflow has no recording from {format_ranks(missing)}, so the totals leave that out; sync it from its node"
        )


def _find_silence_s(recording: "Recording") -> float:
    """The silence after which a rank on another machine counts as dead. Watching the job shows that sooner."""
    from itwin_profile.recording.reader import DEAD_AFTER_SILENCE_S

    written_at = max((stream.ended_at for stream in recording.calls), default=0.0)
    deadline = time.monotonic() + 2 * _SILENCE_S
    while any(stream.is_live_despite(_SILENCE_S) for stream in recording.calls):
        if max(stream.ended_at for stream in recording.calls) > written_at or time.monotonic() > deadline:
            return DEAD_AFTER_SILENCE_S
        time.sleep(0.2)
    return _SILENCE_S


def _some(names: list[str]) -> str:
    rest = len(names) - _MAX_NAMED_JOBS
    listed = ", ".join(names[:_MAX_NAMED_JOBS])
    return f"{listed} and {rest} more" if rest > 0 else listed
