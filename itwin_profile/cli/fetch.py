"""`fetch`: a recording made after the fact, from Prometheus."""

import shutil
import time
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import PRICE_SETTINGS, PROMETHEUS_SETTINGS, TIME_HELP, parse_time, with_settings
from itwin_profile.common.log import WarnOnce
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.settings import Settings


@with_settings(*PROMETHEUS_SETTINGS, "savedir", "job_id", *PRICE_SETTINGS)
def fetch(
    since: Annotated[str, typer.Option(help=f"The start of the range: {TIME_HELP}.")],
    until: Annotated[str, typer.Option(help="The end of the range, in the same way.")] = "now",
    *,
    settings: dict[str, Any],
) -> None:
    """Record a job after the fact, from what Prometheus has of its GPUs. Prints the recording's folder."""
    from itwin_profile.sampler.dcgm.importer import PrometheusImporter

    now = time.time()
    start, end = parse_time("--since", since, now), min(parse_time("--until", until, now), now)
    if start >= end:
        raise ConfigError("--since must be in the past, and before --until")
    importer = PrometheusImporter(Settings.resolve(settings), start, WarnOnce())
    if importer.folder.exists():
        raise ConfigError(f"{importer.folder} exists already; give another --job-id")
    try:
        try:
            importer.extend(end)
        finally:
            importer.close()
    except BaseException:  # Half a range would pass for the whole.
        shutil.rmtree(importer.folder, ignore_errors=True)
        raise
    if importer.is_empty:
        raise ProfileError(f"{importer.reader.no_match() or 'the exporter updated less than twice'} in that range")
    print(importer.folder)
