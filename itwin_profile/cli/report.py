from pathlib import Path
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import PRICE_SETTINGS, Job, TrackingUri, open_job, with_settings, writing
from itwin_profile.settings import Settings


@with_settings(*PRICE_SETTINGS)
def report(
    job: Job = Settings.savedir,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default <job id>.html.")] = None,
    tracking_uri: TrackingUri = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Write a job's report: one HTML file that works offline."""
    from itwin_profile.analysis.summary import load_calls, summarize_calls
    from itwin_profile.views.report import write_report

    with open_job(job, tracking_uri) as recording:
        calls = load_calls(recording)
        path = output or Path(f"{Path(recording.job_id).name}.html")
        with writing(path):
            write_report(summarize_calls(recording.job_id, calls, settings), calls, path)
    print(path)
