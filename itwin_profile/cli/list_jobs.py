import json
from pathlib import Path
from typing import Annotated

import typer

from itwin_profile.cli.options import AsJson
from itwin_profile.errors import RecordingError
from itwin_profile.settings import Settings


def list_jobs(
    savedir: Annotated[Path | None, typer.Argument(help="A folder of recordings; by default itwin-profile.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the jobs in a savedir, with their GPU-hours, utilisation and kWh, and the total."""
    from itwin_profile.analysis.comparison import sweep_total
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.recording.reader import job_folders, open_recording
    from itwin_profile.views.tables import job_table
    from itwin_profile.views.terminal import make_console, render_table

    folder = savedir or Path(Settings.resolve({}).savedir)
    if not folder.is_dir():
        raise RecordingError(f"{folder} is not a folder")
    summaries = [summarize(open_recording(job)) for job in job_folders(folder) or [folder]]
    if as_json:
        jobs = [summary.to_dict() for summary in summaries]
        print(json.dumps({"jobs": jobs, "total": sweep_total(summaries)._asdict()}, indent=2))
    else:
        make_console().print(render_table(job_table(summaries)))
