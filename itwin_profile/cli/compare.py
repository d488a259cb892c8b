import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from itwin_profile.cli.options import AsJson, TrackingUri, open_job, writing
from itwin_profile.errors import ConfigError
from itwin_profile.notices import say


def compare(
    jobs: Annotated[list[str], typer.Argument(help="Two or more jobs. The first is the baseline.")],
    max_energy_increase: Annotated[
        float | None, typer.Option(help="Fail if a job uses more than this many percent more energy than the first.")
    ] = None,
    min_utilization: Annotated[
        float | None, typer.Option(min=0, max=100, help="Fail if a job after the first is less busy, in percent.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write plots to this HTML file.")] = None,
    as_json: AsJson = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Compare jobs' time, energy and scaling; with a limit, as a CI gate."""
    from itwin_profile.analysis import comparison
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.views.tables import comparison_tables
    from itwin_profile.views.terminal import make_console, render_table

    if len(jobs) < 2 and (min_utilization is None or max_energy_increase is not None):
        raise ConfigError("compare needs two jobs or more")
    if any(limit is not None and not math.isfinite(limit) for limit in (max_energy_increase, min_utilization)):
        raise ConfigError("a limit must be a finite number")
    labelled = []
    for job in jobs:
        with open_job(job, tracking_uri) as recording:
            labelled.append((job, summarize(recording)))
    rows = comparison.compare(labelled)
    failures = comparison.failed_gates(rows, max_energy_increase, min_utilization)
    if as_json:
        plain = [{each.name: getattr(row, each.name) for each in fields(row)} for row in rows]
        print(json.dumps({"jobs": plain, "failures": failures}, indent=2, default=lambda summary: summary.to_dict()))
    else:
        make_console().print(*(render_table(table) for table in comparison_tables(rows) if table.rows))
    if output is not None:
        from itwin_profile.views.report import write_comparison

        with writing(output):
            say(f"wrote {write_comparison(rows, output)}")
    for failure in failures:
        say(f"FAILED: {failure}")
    raise typer.Exit(1 if failures else 0)
