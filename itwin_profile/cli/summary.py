import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import PRICE_SETTINGS, AsJson, Job, TrackingUri, open_job, with_settings
from itwin_profile.errors import ConfigError
from itwin_profile.settings import Settings


@with_settings(*PRICE_SETTINGS)
def summary(
    job: Job = Settings.savedir,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show a live table until the job ends.")] = False,
    tracking_uri: TrackingUri = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Show a job's energy, utilisation, idle causes and findings."""
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.views.terminal import make_console, render_summary

    if watch:
        if as_json or job.startswith("runs:/"):
            raise ConfigError("--watch follows a folder on disk in a table, so it takes neither --json nor runs:/<id>")
        from itwin_profile.views.watch import watch_job

        with suppress(KeyboardInterrupt):
            watch_job(Path(job).expanduser(), make_console(), settings)
        return
    with open_job(job, tracking_uri) as recording:
        result = summarize(recording, settings)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        make_console().print(render_summary(result))
