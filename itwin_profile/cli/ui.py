"""`ui`: opens MLflow on a job's charts."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from itwin_profile.cli.options import Job, TrackingUri, job_path, tracker_errors
from itwin_profile.common.log import suppress_and_log, warn
from itwin_profile.common.paths import own_command
from itwin_profile.errors import ProfileError, RecordingError

if TYPE_CHECKING:
    from itwin_profile.loggers.mlflow.client import Client, Run
    from itwin_profile.recording.reader import Recording

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 180.0
_USUAL_STORES = ("sqlite:///mllogs/mlflow/mlflow.db", "sqlite:///mlflow.db", "mlruns")


def ui(
    job: Job = None,
    tracking_uri: TrackingUri = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port; by default a free one.")] = None,
) -> None:
    """Open MLflow on a job's charts. For a local store, this runs the server until Ctrl-C."""
    from itwin_profile.loggers.mlflow.addresses import has_own_ui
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
    if has_own_ui(uri):
        _show(uri, pages)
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
    from itwin_profile.loggers.mlflow.target import SQLITE, absolute_uri

    recorded = recording and recorded_target(recording.streams)
    chosen = given or (recorded and recorded.tracking_uri) or os.environ.get("MLFLOW_TRACKING_URI")
    for uri in map(absolute_uri, [chosen] if chosen else _USUAL_STORES):
        path = uri.removeprefix(SQLITE).removeprefix("file://").removeprefix("file:").partition("?")[0]
        if not path.startswith("/") or Path(path).exists():
            return uri
    if recording is None:
        where = f"at {chosen}" if chosen else "here"
        raise ProfileError(
            f"there is no job and no MLflow store {where}; go to the job's folder, or give --tracking-uri"
        )
    options = [] if chosen else ["--tracking-uri", "sqlite:///mlflow.db"]
    sync = own_command("sync", recording.folder, *options)
    raise ProfileError(
        f"the job {recording.job_id} was only recorded, so MLflow has nothing to show. "
        f"Write its report with `{own_command('report', recording.folder)}`, or deliver it with `{sync}`"
    )


def _job_run(client: "Client", recording: "Recording | None") -> "Run | None":
    from itwin_profile.delivery.finalize import recorded_target
    from itwin_profile.loggers.mlflow.runs import find_job_run

    if recording is None:
        return find_job_run(client, None, None)
    return find_job_run(client, recording.job_id, recorded_target(recording.streams))


def _pages(client: "Client", job: "Run") -> dict[str, str]:
    """Each one's address below the server's."""
    from itwin_profile.loggers.mlflow.addresses import CHARTS, REPORT, REPORT_NAME, page_of
    from itwin_profile.loggers.mlflow.runs import charted_run

    pages = {"Charts": page_of(charted_run(client, job), CHARTS), "Totals": page_of(job)}
    with suppress_and_log("cannot list the run's artifacts"):
        if REPORT_NAME in client.list_artifacts(job, ""):
            pages["Report"] = page_of(job, REPORT)
    return pages


def _show(server: str, pages: dict[str, str]) -> None:
    from itwin_profile.loggers.mlflow.addresses import home_of

    addresses = {name: home_of(server) + page for name, page in (pages or {"MLflow": ""}).items()}
    print(*(f"{name}: {address}" for name, address in addresses.items()), sep="\n", flush=True)
    if sys.stdout.isatty() and {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():  # Never a text browser.
        webbrowser.open(next(iter(addresses.values())))


def _serve(uri: str, port: int | None, pages: dict[str, str]) -> None:
    try:
        with socket.create_server((_HOST, port or 0)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise ProfileError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}); give another --port"
        ) from None
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri, "--workers", "1"]
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}  # That would start some ten more processes.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    warn(f"starting MLflow on {uri}")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        server = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)], env=env, start_new_session=True, **streams
        )  # type: ignore[call-overload]
        try:
            if _wait_until_up(server, f"http://{_HOST}:{port}"):
                _show(f"http://{_HOST}:{port}", pages)
                warn(f"Ctrl-C ends it. From another machine, forward the port first: ssh -L {port}:{_HOST}:{port} HOST")
                server.wait()
        except KeyboardInterrupt:
            return
        finally:
            with suppress(ProcessLookupError):  # MLflow's command leaves its workers behind.
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
        output.seek(0)
        raise ProfileError(f"MLflow's server has stopped, or did not start. Its last words:\n{output.read()[-1500:]}")


def _wait_until_up(server: "subprocess.Popen[bytes]", address: str) -> bool:
    import requests

    deadline = time.monotonic() + _START_TIMEOUT_S
    with requests.Session() as session:
        session.trust_env = False  # A cluster's proxy cannot reach loopback.
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(requests.RequestException):
                return session.get(f"{address}/health", timeout=30).ok
            time.sleep(0.2)
    return False
