"""`ui`: opens MLflow on a job's charts."""

import html
import os
import sys
import tempfile
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from itwin_profile.cli.options import Job, TrackingUri, job_path, tracker_errors
from itwin_profile.cli.sync import suggest_sync
from itwin_profile.common.log import suppress_and_log, warn
from itwin_profile.common.paths import own_command
from itwin_profile.errors import ProfileError, RecordingError

if TYPE_CHECKING:
    from itwin_profile.loggers.mlflow.client import Client, Run
    from itwin_profile.recording.reader import Recording

_HOST = "127.0.0.1"
_USUAL_STORES = ("sqlite:///mllogs/mlflow/mlflow.db", "sqlite:///mlflow.db", "mlruns")


def ui(
    job: Job = None,
    tracking_uri: TrackingUri = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port; by default a free one.")] = None,
) -> None:
    """Open MLflow on a job's charts. For a local store, this runs the server until Ctrl-C."""
    from itwin_profile.loggers.mlflow.addresses import has_own_ui, home_of
    from itwin_profile.loggers.mlflow.client import connect

    recording = _recording(job)
    uri = _tracker(tracking_uri, recording)
    if uri.startswith("databricks"):
        raise ProfileError("the runs are in a Databricks workspace, which has its own UI: look under Experiments there")
    with tracker_errors(uri):
        client = connect(uri, attempts=2)
        run = client.get_run(job[6:].strip("/")) if job and job.startswith("runs:/") else _job_run(client, recording)
        pages = _pages(client, run) if run else {}
    if recording and not run:
        options = ["--tracking-uri", uri] if tracking_uri else []
        command = own_command("sync", recording.folder, *options)
        warn(f"MLflow does not have the job {recording.job_id} yet; to deliver it: {command}")
    elif recording and run and run.status == "RUNNING":
        suggest_sync(recording)
    if has_own_ui(uri):
        _show(home_of(uri), pages)
    else:
        _serve(uri, port, pages)


def _recording(job: str | None) -> "Recording | None":
    from itwin_profile.recording.reader import open_recording

    if job:
        return None if job.startswith("runs:/") else open_recording(job_path(job))
    with suppress(RecordingError):
        return open_recording(job_path(None))
    return None


def _tracker(given: str | None, recording: "Recording | None") -> str:
    """Looking must not make an empty store."""
    from itwin_profile.delivery.finalize import recorded_target
    from itwin_profile.loggers.mlflow.target import SQLITE, absolute_uri, store_path

    recorded = recording and recorded_target(recording.streams)
    chosen = given or (recorded and recorded.tracking_uri) or os.environ.get("MLFLOW_TRACKING_URI")
    candidates = [absolute_uri(uri) for uri in ([chosen] if chosen else _USUAL_STORES)]
    if recording and recorded and not given:  # The project's folder may have been moved, with its store.
        project = recording.folder.resolve().parent.parent
        files = [uri.removeprefix(SQLITE) for uri in _USUAL_STORES if uri.startswith(SQLITE)]
        candidates += [f"{SQLITE}{project / file}" for file in files if recorded.tracking_uri.endswith(f"/{file}")]
    for uri in candidates:
        if not (path := store_path(uri)).startswith("/") or Path(path).exists():
            return uri
    raise ProfileError(_why_no_store(chosen, bool(given), recording))


def _why_no_store(uri: str | None, is_given: bool, recording: "Recording | None") -> str:
    if recording is None or is_given:
        where = f"at {uri}" if uri else "here, and no job"
        return f"there is no MLflow store {where}; go to the job's folder, or check --tracking-uri"
    if uri and any(stream.is_live and not stream.start.settings.offline for stream in recording.calls):
        return f"the job {recording.job_id} has just begun, and has not made its store yet; try again in a moment"
    report = own_command("report", recording.folder)
    if uri and not any(stream.start.settings.offline or stream.start.rank.multi_node for stream in recording.calls):
        return f"the job's store is not at {uri}. If it has moved, give --tracking-uri. `{report}` needs no store"
    sync = own_command("sync", recording.folder, *([] if uri else ["--tracking-uri", "sqlite:///mlflow.db"]))
    return (
        f"the job {recording.job_id} was only recorded, so MLflow has nothing to show. "
        f"Write its report with `{report}`, or deliver it with `{sync}`"
    )


def _job_run(client: "Client", recording: "Recording | None") -> "Run | None":
    from itwin_profile.delivery.finalize import recorded_target
    from itwin_profile.loggers.mlflow.runs import find_job_run

    if recording is None:
        return find_job_run(client, None, None)
    return find_job_run(client, recording.job_id, recorded_target(recording.streams))


def _pages(client: "Client", job: "Run") -> dict[str, str]:
    """Each one's address below the server's."""
    from itwin_profile.loggers.mlflow.addresses import REPORT, REPORT_NAME, charts_of, page_of, table_of
    from itwin_profile.loggers.mlflow.runs import child_runs

    children = child_runs(client, job)
    pages = {"Charts": charts_of(job, children), "Totals": page_of(job)}
    if children[1:]:
        pages["All runs"] = table_of(job)
    with suppress_and_log("cannot list the run's artifacts"):
        if REPORT_NAME in client.list_artifacts(job, ""):
            pages["Report"] = page_of(job, REPORT)
    return pages


def _show(home: str, pages: dict[str, str]) -> None:
    addresses = {name: home + page for name, page in (pages or {"MLflow": ""}).items()}
    print(*(f"{name}: {address}" for name, address in addresses.items()), sep="\n", flush=True)
    if sys.stdout.isatty() and {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():  # Never a text browser.
        _open_in_browser(next(iter(addresses.values())))


def _open_in_browser(address: str) -> None:
    """Through a private file, since any user can read a command line, and the address may have a token."""
    with suppress_and_log("cannot open a browser"):
        descriptor, path = tempfile.mkstemp(".html", "itwin-profile-")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(f'<meta http-equiv="refresh" content="0; url={html.escape(address)}">')
        webbrowser.open(Path(path).as_uri())


def _serve(uri: str, port: int | None, pages: dict[str, str]) -> None:
    """In this process. `mlflow server` would open a port of its own, which any user of the machine could reach."""
    from itwin_profile.cli.serving import PrivateServer

    server = PrivateServer(_HOST, port or 0)
    warn(f"starting MLflow on {uri}")
    from mlflow import server as mlflow_server

    # As `mlflow server` sets them by default.
    os.environ[mlflow_server.BACKEND_STORE_URI_ENV_VAR] = uri
    os.environ[mlflow_server.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
    os.environ[mlflow_server.ARTIFACTS_DESTINATION_ENV_VAR] = "./mlartifacts"
    os.environ[mlflow_server.SERVE_ARTIFACTS_ENV_VAR] = "true"

    def show() -> None:
        _show(server.address, pages)
        forward = f"ssh -L {server.port}:{_HOST}:{server.port} HOST"
        warn(f"Ctrl-C ends it. From another machine, forward the port first: {forward}")

    server.serve(mlflow_server.app, show)
