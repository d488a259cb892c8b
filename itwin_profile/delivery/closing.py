"""The last lines of a job's output: its verdict, its total, its top finding, and where to see more."""

import time
from contextlib import suppress
from pathlib import Path

from itwin_profile.analysis.summary import summarize
from itwin_profile.common.paths import own_command
from itwin_profile.delivery.finalize import JobFinalizer
from itwin_profile.loggers.mlflow.addresses import charts_of, has_own_ui, home_of
from itwin_profile.recording.events import CALL
from itwin_profile.recording.reader import open_recording, read_streams
from itwin_profile.views.answer import closing_lines

_OTHER_RANKS_S = 3.0


def result_lines(job_folder: Path, finalizer: JobFinalizer | None) -> list[str]:
    summary = finalizer.summary if finalizer else None
    if summary is None or summary.running:
        wait_for_other_ranks(job_folder)
        summary = summarize(open_recording(job_folder))
    starts = [stream.start for stream in read_streams(job_folder, 0) if stream.start.kind == "measurement"]
    has_told_total = (
        summary.world_size == 1 and [start.subject for start in starts] == [CALL] and summary.outcome != "killed"
    )
    return closing_lines(summary, has_told_total)


def wait_for_other_ranks(job_folder: Path) -> None:
    """They end at about the same time as the first, which is the one that gives the job's result."""
    deadline = time.monotonic() + _OTHER_RANKS_S
    while time.monotonic() < deadline and _has_other_live_ranks(job_folder):
        time.sleep(0.1)


def _has_other_live_ranks(job_folder: Path) -> bool:
    calls = (stream for stream in read_streams(job_folder) if stream.start.kind == "measurement")
    return any(stream.global_rank > 0 and stream.is_live for stream in calls)


def next_steps(job_folder: Path, finalizer: JobFinalizer | None) -> list[str]:
    """It names MLflow only if that has the job."""
    shown = job_folder
    with suppress(ValueError, OSError):
        shown = job_folder.relative_to(Path.cwd())
    lines = [f"Details: {own_command('summary', shown)}"]
    if finalizer and has_own_ui(finalizer.tracking_uri):
        runs = finalizer.runs
        lines.append(
            f"Charts: {home_of(finalizer.tracking_uri)}{charts_of(runs.job, [runs.worker] if runs.is_alone else [])}"
        )
    elif finalizer:
        lines.append(f"Charts: {own_command('ui', shown)}")
    return lines
