"""`list`: the jobs of some folders or of a tracker, with their totals."""

import gc
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from itwin_profile.cli.options import (
    PRICE_SETTINGS,
    TIME_HELP,
    AsJson,
    default_savedir,
    existing_tracker,
    parse_time,
    tracker_errors,
    with_settings,
    writing,
)
from itwin_profile.common.log import warn
from itwin_profile.errors import ConfigError, RecordingError

if TYPE_CHECKING:
    from itwin_profile.analysis.job_record import JobRecord
    from itwin_profile.analysis.team import Ledger

Filter = Callable[["JobRecord"], bool]


@with_settings(*(name for name in PRICE_SETTINGS if name != "peak_tflops"))
def list_jobs(
    savedir: Annotated[
        list[Path] | None, typer.Argument(help="Folders of recordings; by default itwin-profile.")
    ] = None,
    tracking_uri: Annotated[str | None, typer.Option(help="List this MLflow tracker's jobs, and no folder's.")] = None,
    experiment_name: Annotated[list[str] | None, typer.Option(help="Only this experiment. May be repeated.")] = None,
    user: Annotated[list[str] | None, typer.Option(help="Only this user's jobs. May be repeated.")] = None,
    since: Annotated[str | None, typer.Option(help=f"Only jobs that started since then: {TIME_HELP}.")] = None,
    until: Annotated[str | None, typer.Option(help="Only jobs that started before then.")] = None,
    by: Annotated[str | None, typer.Option(help="Group by user, experiment, script, week, finding or array.")] = None,
    sort: Annotated[
        str | None, typer.Option(help="started, gpu-hours, energy, rent, carbon, idle, savable, lost or utilization.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a .csv, .json or .html file.")] = None,
    as_json: AsJson = False,
    *,
    settings: dict[str, Any],
) -> None:
    """List jobs with their GPU-hours, energy and waste, and name the lines to mend first."""
    from itwin_profile.analysis.team import GROUPINGS, SORT_KEYS, Ledger

    sort = sort and next((key for key, name in SORT_KEYS.items() if sort == name), sort)
    for flag, value, known in (("--by", by, GROUPINGS), ("--sort", sort, SORT_KEYS)):
        if value is not None and value not in known:
            raise ConfigError(f"{flag} must be one of {', '.join(known)}, not {value!r}")
    if output is not None and output.suffix.lower() not in (".csv", ".json", ".html"):
        raise ConfigError(f"name the file *.csv, *.json or *.html, not {output.name}")
    first = parse_time("--since", since, time.time()) if since else 0.0
    last = parse_time("--until", until, time.time()) if until else math.inf
    if first >= last:
        raise ConfigError("--since must be before --until")

    def is_wanted(record: "JobRecord") -> bool:
        is_in_experiment = not experiment_name or record.experiment in experiment_name
        return is_in_experiment and (not user or record.user in user) and first <= (record.started_at or 0) < last

    ledger = Ledger()
    if tracking_uri and savedir:
        raise ConfigError("give folders or --tracking-uri, not both")
    if tracking_uri:
        _read_tracker(ledger, existing_tracker(tracking_uri), experiment_name or [], (first, last), is_wanted, settings)
    else:
        _read_folders(ledger, savedir or [Path(default_savedir())], is_wanted, settings)
    _show(ledger, by, sort, output, as_json)


def _read_tracker(
    ledger: "Ledger",
    uri: str,
    experiments: list[str],
    span: tuple[float, float],
    is_wanted: Filter,
    prices: dict[str, Any],
) -> None:
    from itwin_profile.analysis.footprint import repriced
    from itwin_profile.delivery.tracked_jobs import add_tracked_job, read_jobs, record_of_run
    from itwin_profile.loggers.mlflow.client import connect

    sharing = 0
    with tracker_errors(uri):
        for run, experiment in read_jobs(connect(uri, attempts=3), experiments, *span):
            if is_wanted(record := record_of_run(run, experiment)):
                add_tracked_job(ledger, run, repriced(record, prices))
                sharing += "gpu_shared" in run.tags
    if sharing:
        ledger.notes.append(f"{sharing:,} job(s) shared a GPU with other work, and each counts all of that GPU.")


def _read_folders(ledger: "Ledger", savedirs: list[Path], is_wanted: Filter, prices: dict[str, Any]) -> None:
    from itwin_profile.analysis.recorded_jobs import occupations, recorded_job, shared_parts
    from itwin_profile.analysis.summary import summarize_calls
    from itwin_profile.recording.reader import job_folders, open_recording
    from itwin_profile.timeline.calls import load_calls

    occupied, folders = [], {}

    def add(folder: Path) -> None:
        recording = open_recording(folder)
        if (key := repr([stream.identity for stream in recording.streams[:1]] or folder)) in folders:
            return
        summary = summarize_calls(recording.job_id, calls := load_calls(recording), prices)
        if is_wanted(record := recorded_job(recording, summary)):
            folders[key] = recording.folder
            ledger.add(key, record, summary.to_dict())
            occupied.extend([] if record.simulated else occupations(key, calls))

    for savedir in (path.expanduser() for path in savedirs):
        if not savedir.is_dir():
            raise RecordingError(f"{savedir} is not a folder; for the jobs in MLflow, give --tracking-uri")
        for job in (jobs := job_folders(savedir)) or [savedir]:
            try:
                add(job)
            except RecordingError as error:
                if not jobs:
                    raise
                warn(f"skipping the job {job.name}: {error}")
            gc.collect()  # A job's arrays are in cycles, and too few objects to set the collector off.
    ledger.parts = shared_parts(occupied, lambda key: load_calls(open_recording(folders[key])))


def _show(ledger: "Ledger", by: str | None, sort: str | None, output: Path | None, as_json: bool) -> None:
    from itwin_profile.views import team
    from itwin_profile.views.terminal import make_console, render_table

    is_for_people = not as_json and (output is None or output.suffix.lower() == ".html")
    ledger.counts_simulated = is_for_people and len(ledger) > 0 == ledger.total().jobs
    if output is not None:
        with writing(output):
            if output.suffix.lower() == ".html":
                team.write_page(ledger, by, sort, output)
            else:
                write = team.write_csv if output.suffix.lower() == ".csv" else team.write_json
                with output.open("w", encoding="utf-8", newline="") as file:
                    write(ledger, by, sort, file)
        warn(f"wrote {output}")
    if as_json:
        team.write_json(ledger, by, sort, sys.stdout)
    elif output is None:
        make_console().print(*map(render_table, team.tables(ledger, by, sort)))
