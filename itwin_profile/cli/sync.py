from dataclasses import replace
from typing import Annotated

import typer

from itwin_profile.cli.options import Job, open_job, tracker_errors
from itwin_profile.errors import RecordingError
from itwin_profile.notices import say
from itwin_profile.settings import Settings


def sync(
    job: Job = Settings.savedir,
    tracking_uri: Annotated[str | None, typer.Option(help="By default the tracker that the job was to log to.")] = None,
    experiment_name: Annotated[str | None, typer.Option(help="For a job that was recorded with no tracker.")] = None,
) -> None:
    """Deliver what MLflow lacks of a job. Safe to repeat."""
    from rich.progress import Progress

    from itwin_profile.analysis.traces import grouped
    from itwin_profile.delivery import artifacts
    from itwin_profile.delivery.finishing import write_job_totals
    from itwin_profile.delivery.sync import choose_tracking_uri, recorded_target, sync_rank
    from itwin_profile.loggers.entries import Entry
    from itwin_profile.loggers.mlflow_client import connect
    from itwin_profile.loggers.mlflow_target import MLflowTarget
    from itwin_profile.redaction import redact
    from itwin_profile.units import format_ranks
    from itwin_profile.views.terminal import make_console

    with open_job(job) as recording:
        if not recording.streams:
            raise RecordingError(f"{recording.folder} has nothing to deliver")
        uri = choose_tracking_uri(recording.streams, tracking_uri)
        # Ranks that had no tracker of their own join the job run of those that had.
        known = recorded_target(recording.streams) or MLflowTarget(uri)
        fallback = replace(
            known,
            tracking_uri=uri,
            experiment_name=experiment_name or known.experiment_name,
            run_id=None,
            owns_runs=True,
        )
        by_rank = sorted(grouped(recording.streams, lambda stream: stream.global_rank).items())
        delivered: list[int] = []
        with tracker_errors(uri), Progress(console=make_console(stderr=True)) as bar:
            task, client = bar.add_task("delivering", total=len(by_rank) + 1), connect(uri)

            def count(batch: list[Entry]) -> None:
                delivered.append(len(batch))
                bar.update(task, description=f"delivered {sum(delivered):,} entries")

            for _, streams in by_rank:
                job_run_id = sync_rank(streams, fallback, takes_over=True, on_batch=count).job.info.run_id
                artifacts.upload(client, job_run_id, streams)
                bar.advance(task)
            missing = write_job_totals(client, job_run_id, say).missing_ranks if recording.calls else []
            bar.advance(task)
    print(f"Delivered {sum(delivered):,} new entries to {redact(uri)}. The job is runs:/{job_run_id}")
    if missing:
        say(
            f"MLflow has no recording from {format_ranks(missing)}, so the totals leave that out; sync it from its node"
        )
