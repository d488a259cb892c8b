import shutil
import time
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import PRICE_SETTINGS, PROMETHEUS_SETTINGS, TIME_HELP, parse_time, with_settings
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.notices import Once
from itwin_profile.settings import Settings


@with_settings(*PROMETHEUS_SETTINGS, "savedir", "job_id", *PRICE_SETTINGS)
def fetch(
    since: Annotated[str, typer.Option(help=f"The start of the range: {TIME_HELP}.")],
    until: Annotated[str, typer.Option(help="The end of the range, in the same way.")] = "now",
    *,
    settings: dict[str, Any],
) -> None:
    """Record a job after the fact, from what Prometheus has of its GPUs. Prints the recording's folder."""
    from itwin_profile.sampler.transcript import Transcript

    now = time.time()
    start, end = parse_time("--since", since, now), min(parse_time("--until", until, now), now)
    if start >= end:
        raise ConfigError("--since must be in the past, and before --until")
    transcript = Transcript(Settings.resolve(settings), start, Once())
    if transcript.folder.exists():
        raise ConfigError(f"{transcript.folder} exists already; give another --job-id")
    try:
        try:
            transcript.extend(end)
        finally:
            transcript.close()
    except BaseException:  # Half a range would pass for the whole.
        shutil.rmtree(transcript.folder, ignore_errors=True)
        raise
    if transcript.is_empty:
        raise ProfileError(f"{transcript.feed.no_match() or 'the exporter updated less than twice'} in that range")
    print(transcript.folder)
