"""`dashboard`: a job in the browser, from its recording or from Prometheus."""

import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from itwin_profile.cli.options import (
    PROMETHEUS_SETTINGS,
    TIME_HELP,
    TrackingUri,
    job_path,
    open_job,
    parse_time,
    with_settings,
)
from itwin_profile.common.log import WarnOnce, log_error, warn
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.settings import Settings

if TYPE_CHECKING:
    from itwin_profile.views.dashboard import JobCatalog

_POLL_S = 1.0


@with_settings(*PROMETHEUS_SETTINGS)
def dashboard(
    job: Annotated[
        str | None, typer.Argument(help="A job's id or folder, a savedir, or runs:/<id>; by default itwin-profile.")
    ] = None,
    since: Annotated[str | None, typer.Option(help=f"With Prometheus, where to begin (30m): {TIME_HELP}.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8501,
    tracking_uri: TrackingUri = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Watch a running job in the browser. With --prometheus-url or --pod, it reads Prometheus and no recording."""
    is_from_prometheus = bool(settings or since)
    if job and is_from_prometheus:
        raise ConfigError("give a recording, or the options for Prometheus, not both")
    checked = Settings.resolve(settings)
    start = parse_time("--since", since or "30m", time.time())
    with (
        _prometheus(checked, start)
        if is_from_prometheus
        else _recordings(job or checked.savedir, tracking_uri) as catalog
    ):
        from itwin_profile.cli.serving import PrivateServer
        from itwin_profile.views.dashboard_server import make_app

        server = PrivateServer(host, port)
        server.serve(make_app(catalog), lambda: print(f"Dashboard: {server.address}\nCtrl-C ends it.", flush=True))


@contextmanager
def _recordings(job: str, tracking_uri: str | None) -> Iterator["JobCatalog"]:
    from itwin_profile.views.dashboard import JobCatalog

    if job.startswith("runs:/"):
        with open_job(job, tracking_uri) as recording:
            yield JobCatalog(recording.folder)
    elif (path := job_path(job).resolve()).is_file():
        raise ConfigError(f"{job} is not a folder; give a job's folder, a savedir or runs:/<id>")
    else:
        if not path.exists():
            warn(f"{path} does not exist yet; waiting for a job to make it")
        yield JobCatalog(path)


@contextmanager
def _prometheus(settings: Settings, start: float) -> Iterator["JobCatalog"]:
    """A thread keeps a temporary recording up to date, and the page reads that like any other."""
    from itwin_profile.analysis.live import SourceProblem
    from itwin_profile.backends.dcgm.labels import SeriesFilter
    from itwin_profile.sampler.dcgm.importer import PrometheusImporter
    from itwin_profile.views.dashboard import JobCatalog

    problem: SourceProblem | None = SourceProblem(f"Asking Prometheus at {settings.prometheus_url}.", is_down=False)
    stopping = threading.Event()

    def follow() -> None:
        nonlocal problem
        while not stopping.is_set():
            try:
                importer.extend(time.time())
                waiting = "The exporter has not yet updated twice." if importer.is_empty else None
                problem = SourceProblem(text, False) if (text := importer.reader.no_match() or waiting) else None
                importer.note_doubts()
            except Exception as error:
                log_error("cannot read Prometheus", error)
                problem = SourceProblem(describe(error), True)
            stopping.wait(_POLL_S)
        with suppress(ProfileError):
            importer.close()

    selection = SeriesFilter.from_settings(settings)
    names = selection.pods or selection.nodes or selection.uuids or [selection.namespace or ""]
    title = re.sub(r"[^\w.-]", "_", names[0])[:100] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    with tempfile.TemporaryDirectory(prefix="itwin-profile-", ignore_cleanup_errors=True) as savedir:
        importer = PrometheusImporter(replace(settings, savedir=savedir, job_id=title.lstrip(".")), start, WarnOnce())
        thread = threading.Thread(target=follow, name="itwin-profile-prometheus", daemon=True)
        thread.start()
        try:
            yield JobCatalog(importer.folder, lambda: problem)
        finally:
            stopping.set()
            thread.join(2 * _POLL_S)
