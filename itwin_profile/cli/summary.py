import json
from typing import Any

from itwin_profile.cli.options import PRICE_SETTINGS, AsJson, Job, TrackingUri, open_job, with_settings
from itwin_profile.settings import Settings


@with_settings(*PRICE_SETTINGS)
def summary(
    job: Job = Settings.savedir, as_json: AsJson = False, tracking_uri: TrackingUri = None, *, settings: dict[str, Any]
) -> None:
    """Show a job's energy, utilisation, idle causes and findings."""
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.views.terminal import make_console, render_summary

    with open_job(job, tracking_uri) as recording:
        result = summarize(recording, settings)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        make_console().print(render_summary(result))
