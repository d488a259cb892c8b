"""`sync`: uploads what MLflow lacks of a job."""

import os
from typing import Annotated

import typer

from itwin_profile.cli.options import Job, open_job, tracker_errors
from itwin_profile.common.log import warn
from itwin_profile.common.redaction import redact
from itwin_profile.common.units import format_ranks
from itwin_profile.errors import ConfigError, RecordingError


def sync(
    job: Job = None,
    tracking_uri: Annotated[str | None, typer.Option(help="By default the tracker that the job was to log to.")] = None,
    experiment_name: Annotated[str | None, typer.Option(help="For a job that was recorded with no tracker.")] = None,
) -> None:
    """Upload a job's unsent samples and its totals to MLflow. Safe to repeat."""
    from rich.progress import Progress

    from itwin_profile.delivery.finalize import JobFinalizer, recorded_target
    from itwin_profile.loggers.mlflow.target import absolute_uri
    from itwin_profile.views.terminal import make_console

    with open_job(job) as recording:
        if not recording.streams:
            raise RecordingError(f"{recording.folder} has nothing to deliver")
        recorded = recorded_target(recording.streams)
        if not (uri := tracking_uri or (recorded and recorded.tracking_uri) or os.environ.get("MLFLOW_TRACKING_URI")):
            raise ConfigError(
                "this job was recorded without a tracker: give --tracking-uri, or set MLFLOW_TRACKING_URI"
            )
        with tracker_errors(uri := absolute_uri(uri)), Progress(console=make_console(stderr=True)) as bar:
            task = bar.add_task("delivering", total=len({stream.global_rank for stream in recording.streams}) + 1)
            finalizer = JobFinalizer(recording.folder, None, uri, warn, experiment_name)
            finalizer.deliver_totals(on_rank=lambda: bar.advance(task))
            finalizer.deliver_artifacts()
            bar.advance(task)
    run_id = finalizer.runs.job.run_id
    print(f"Delivered {finalizer.exported_entries:,} new entries to {redact(uri)}. The job is runs:/{run_id}")
    if missing := finalizer.missing_ranks:
        warn(
            f"MLflow has no recording from {format_ranks(missing)}, so the totals leave that out; sync it from its node"
        )
