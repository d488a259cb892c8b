"""The commands that read jobs: `summary`, `report`, `compare`, `export` and `model-card`."""

import json
import math
from contextlib import ExitStack, suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import (
    PRICE_SETTINGS,
    AsJson,
    Job,
    TrackingUri,
    job_path,
    open_job,
    with_settings,
    writing,
)
from itwin_profile.cli.sync import suggest_sync
from itwin_profile.common.log import warn
from itwin_profile.errors import ConfigError


@with_settings(*PRICE_SETTINGS, "ignore")
def summary(
    job: Job = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show a live table until the job ends.")] = False,
    tracking_uri: TrackingUri = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Show a job's verdict, findings, totals and idle causes."""
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.views.terminal import make_console, render_summary

    if watch:
        if as_json or (job or "").startswith("runs:/"):
            raise ConfigError("--watch follows a folder on disk in a table, so it takes neither --json nor runs:/<id>")
        from itwin_profile.views.watch import watch_job

        with suppress(KeyboardInterrupt):
            watch_job(job_path(job), make_console(), settings)
        return
    with open_job(job, tracking_uri) as recording:
        result = summarize(recording, settings)
        if result.ending and not (job or "").startswith("runs:/"):
            suggest_sync(recording)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        make_console().print(render_summary(result))


@with_settings(*PRICE_SETTINGS, "ignore")
def report(
    job: Job = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write; by default <job id>.html.")
    ] = None,
    tracking_uri: TrackingUri = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Write a job's report: one HTML file that works offline."""
    from itwin_profile.analysis.summary import summarize_calls
    from itwin_profile.timeline.calls import load_calls
    from itwin_profile.views.report import write_report

    with open_job(job, tracking_uri) as recording:
        calls = load_calls(recording)
        path = output or Path(f"{Path(recording.job_id).name}.html")
        with writing(path):
            write_report(summarize_calls(recording.job_id, calls, settings), calls, path)
    print(path)


def compare(
    jobs: Annotated[
        list[str], typer.Argument(help="Two or more jobs, by name, id or folder. The first is the baseline.")
    ],
    max_energy_increase: Annotated[
        float | None, typer.Option(help="Fail if a job uses more than this many percent more energy than the first.")
    ] = None,
    min_utilization: Annotated[
        float | None,
        typer.Option(min=0, max=100, help="Fail if a job after the first is busy for less than this percent."),
    ] = None,
    max_slowdown: Annotated[
        float | None, typer.Option(help="Fail if a job's steady state is more than this many percent slower.")
    ] = None,
    per: Annotated[
        str | None, typer.Option(help="Compare the steady states per step, sample or token, and not the totals.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write plots to this HTML file.")] = None,
    as_json: AsJson = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Compare the speed and energy of jobs. With a limit, it is a gate for CI."""
    from itwin_profile.analysis import comparison
    from itwin_profile.analysis.results import Summary, to_json
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.views import comparison as shown
    from itwin_profile.views.terminal import make_console, render_table
    from itwin_profile.views.terminal import plain as plain_text

    if len(jobs) < 2 and (min_utilization is None or max_energy_increase is not None or max_slowdown is not None):
        raise ConfigError("compare needs two jobs or more")
    if any(
        limit is not None and not math.isfinite(limit) for limit in (max_energy_increase, min_utilization, max_slowdown)
    ):
        raise ConfigError("a limit must be a finite number")
    if (per := per and per.lower().removesuffix("s")) not in (None, *comparison.UNITS):
        raise ConfigError("--per must be step, sample or token")
    if as_json and markdown:
        raise ConfigError("give --json or --markdown, not both")
    labelled: list[tuple[str, Summary]] = []
    for job in jobs:
        with open_job(job, tracking_uri) as recording:
            result = summarize(recording)
        label = (result.name or result.job_id) if job.startswith("runs:/") else job
        is_taken = job.startswith("runs:/") and any(label == other for other, _ in labelled)
        labelled.append((f"{label} ({job[6:14]})" if is_taken else label, result))
    rows = comparison.compare(labelled, per)
    failures = comparison.failed_gates(rows, max_energy_increase, min_utilization, max_slowdown, per)
    warnings = [warning for row in rows for warning in row.warnings]
    if as_json:
        plain = [{field.name: getattr(row, field.name) for field in fields(row)} for row in rows]
        print(json.dumps({"jobs": plain, "failures": failures, "warnings": warnings}, indent=2, default=to_json))
    elif markdown:
        from itwin_profile.views.markdown import comparison_markdown

        print(comparison_markdown(rows, failures))
    else:
        make_console().print(*(render_table(table) for table in shown.tables(rows) if table.rows))
        make_console().print(*(plain_text(f"\n{sentence}") for sentence in shown.sentences(rows)), soft_wrap=True)
    if output is not None:
        from itwin_profile.views.report import write_comparison

        with writing(output):
            warn(f"wrote {write_comparison(rows, output, failures)}")
    for row in rows:
        for warning in row.warnings:
            if per is None or warning not in row.work_differences:
                warn(f"warning: {warning}")
    for failure in failures:
        warn(f"FAILED: {failure}")
    raise typer.Exit(1 if failures else 0)


def export(
    job: Job = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write; by default <job id>.csv.")
    ] = None,
    file_format: Annotated[
        str | None, typer.Option("--format", help="csv or parquet; by default as the file's name ends.")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Write a job's samples as one table, in CSV or Parquet."""
    from itwin_profile.views.export import export as write_table

    chosen = (file_format or (output.suffix.lstrip(".") if output else "csv")).lower()
    with open_job(job, tracking_uri) as recording:
        path = output or Path(f"{Path(recording.job_id).name}.{chosen}")
        with writing(path):
            rows = write_table(recording, path, chosen)
    print(f"{path}: {rows:,} rows")


@with_settings("carbon_intensity", "carbon_region", "pue")
def model_card(
    jobs: Annotated[
        list[str] | None, typer.Argument(help="The jobs that made the model; by default the newest.")
    ] = None,
    training_type: Annotated[str | None, typer.Option(help="pre-training or fine-tuning.")] = None,
    tracking_uri: TrackingUri = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Print the co2_eq_emissions block of a Hugging Face model card, and a paragraph of method."""
    from itwin_profile.analysis.emissions import emissions_of
    from itwin_profile.views.model_card import card_text

    with ExitStack() as opened:
        recordings = [opened.enter_context(open_job(job, tracking_uri)) for job in jobs or [""]]
        print(card_text(emissions_of(recordings, settings), training_type))
