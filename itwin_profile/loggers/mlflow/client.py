"""What we need of an MLflow tracker, and the choice of a client for it."""

import functools
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.retry import OutageError, RefusedError
from itwin_profile.errors import ProfileError

_HTTP_PLUG_IN = re.compile(
    r"\[mlflow\.request_header_provider\]|\[mlflow\.tracking_store\][^\[]*^https?\s*=", re.MULTILINE
)
_TRACKER_VARIABLE = re.compile(
    r"MLFLOW_(TRACKING_(?!URI)|WORKSPACE|ALLOW_FILE_STORE|S3_)|AWS_|AZURE_|DATABRICKS_|GOOGLE_APPLICATION_"
    r"|WANDB_(?!SERVICE|SWEEP_|RUN_ID|RESUME)|(REQUESTS|CURL)_CA_BUNDLE|NETRC|(?i:(https?|all|no)_proxy)"
)
_MAX_EXPERIMENTS_PER_SEARCH = 100  # Databricks's limit
_NOTEBOOK_TOKEN_AGE_S = 600  # after which Databricks is asked for it again
# An overload or an outage, or credentials that may yet come.
PASSING_STATUSES = frozenset([401, 403, 408, 429, *range(500, 600)])


class MissingError(RefusedError):
    """The tracker has no such run or experiment."""


class Point(NamedTuple):
    """One value of one metric."""

    key: str
    value: float
    timestamp_ms: int
    step: int


@dataclass
class Run:
    """A run as the tracker has it, with the latest point of each metric."""

    run_id: str
    experiment_id: str
    status: str
    start_ms: int
    end_ms: int | None
    is_deleted: bool
    artifact_uri: str
    tags: dict[str, str]
    params: dict[str, str]
    latest: dict[str, Point]

    @classmethod
    def from_json(cls, run: Mapping[str, Any]) -> "Run":
        """From MLflow's REST API, in which an empty list is left out, and a number may be text."""
        info, data = run["info"], run.get("data", {})
        tags, params = (
            {pair["key"]: pair.get("value", "") for pair in data.get(part, [])} for part in ("tags", "params")
        )
        points = (
            Point(point["key"], float(point.get("value", 0)), int(point.get("timestamp", 0)), int(point.get("step", 0)))
            for point in data.get("metrics", [])
        )
        return cls(
            info["run_id"],
            str(info["experiment_id"]),
            info.get("status", "RUNNING"),
            int(info.get("start_time", 0)),
            int(info.get("end_time", 0)) or None,
            info.get("lifecycle_stage") == "deleted",
            info.get("artifact_uri", ""),
            tags,
            params,
            {point.key: point for point in points},
        )


class Experiment(NamedTuple):
    """An experiment as the tracker has it."""

    experiment_id: str
    is_deleted: bool


class Client(Protocol):
    """A tracker. A call raises `OutageError` for a failure that may pass, and `RefusedError` for one that will not."""

    tracking_uri: str

    def find_experiment(self, name: str) -> Experiment | None: ...
    def create_experiment(self, name: str) -> str: ...
    def experiment_names(self) -> dict[str, str]:
        """By id."""

    def get_run(self, run_id: str) -> Run: ...
    def search_runs(self, experiment_ids: list[str], query: str) -> Iterator[Run]:
        """It asks for a page at a time."""

    def create_run(self, experiment_id: str, name: str | None, start_ms: int, tags: dict[str, str]) -> Run: ...

    def timestamps_ms(self, run_id: str, key: str) -> set[int]:
        """Those of a metric's points."""

    def set_status(self, run_id: str, status: str, end_ms: int | None = None) -> None: ...
    def delete_run(self, run_id: str) -> None: ...
    def log_batch(self, run_id: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None: ...
    def list_artifacts(self, run: Run, folder: str) -> dict[str, int]:
        """The size of each file in the folder by its name, and 0 for each folder."""

    def upload_artifact(self, run: Run, path: Path, folder: str) -> None: ...
    def download_artifact(self, run: Run, name: str, into: Path) -> None:
        """Write the file `name` to `into / name`."""


def connect(tracking_uri: str, attempts: int = 1) -> Client:
    """A client that tries a request `attempts` times. It asks nothing yet, and never ends a run by itself."""
    if needs_sdk(tracking_uri):
        from itwin_profile.loggers.mlflow.sdk import SDKClient

        return SDKClient(tracking_uri)
    from itwin_profile.loggers.mlflow.rest import RestClient

    return RestClient(tracking_uri, attempts)


def search(client: Client, experiments: list[str], query: str) -> Iterator[Run]:
    for first in range(0, len(experiments), _MAX_EXPERIMENTS_PER_SEARCH):
        yield from client.search_runs(experiments[first : first + _MAX_EXPERIMENTS_PER_SEARCH], query)


def needs_sdk(tracking_uri: str) -> bool:
    """Whether only the mlflow package can serve a tracker: a local store, Databricks, signed requests, plug-ins."""
    is_signed = is_switched_on("MLFLOW_TRACKING_AWS_SIGV4") or "MLFLOW_TRACKING_AUTH" in os.environ
    is_plain_http = tracking_uri.startswith(("http://", "https://")) and not is_signed
    return not is_plain_http or "DATABRICKS_RUNTIME_VERSION" in os.environ or _has_http_plug_in()


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def tracker_variables() -> dict[str, str]:
    """The variables with which a tracker is reached. Our other processes follow the trainer's."""
    variables = {name: os.environ[name] for name in os.environ if _TRACKER_VARIABLE.match(name)}
    if "DATABRICKS_RUNTIME_VERSION" in os.environ and "mlflow.utils.databricks_utils" in sys.modules:
        return {**_notebook_variables(time.monotonic() // _NOTEBOOK_TOKEN_AGE_S), **variables}
    return variables


@functools.lru_cache(maxsize=1)
def _notebook_variables(period: float) -> dict[str, str]:
    """A Databricks notebook's token is in no variable, so a child process has to be given it."""
    with suppress_and_log("Databricks does not give the notebook's token"):
        given = sys.modules["mlflow.utils.databricks_utils"].get_databricks_env_vars("databricks")
        return {name: value for name, value in given.items() if name != "MLFLOW_TRACKING_URI"}
    return {}


@functools.cache
def _has_http_plug_in() -> bool:
    """importlib.metadata would cost each sampler a tenth of a second."""
    declared = (path for folder in sys.path for path in Path(folder).glob("*-info/entry_points.txt"))
    return any(_HTTP_PLUG_IN.search(path.read_text(errors="replace")) for path in declared)


def tracker_error(status: int, code: str | None, message: str) -> ProfileError:
    """The exception for an answer with this HTTP status and error code. A proxy's answer has no code."""
    is_database_down = "OperationalError" in message  # Older servers answer 400 for it.
    if status in PASSING_STATUSES or (status in (404, 405) and not code) or is_database_down:
        return OutageError(message)
    return (MissingError if code == "RESOURCE_DOES_NOT_EXIST" else RefusedError)(message)


def configure_own_process(tracking_uri: str) -> None:
    """For processes that are ours alone. MLflow's own retries would spend four minutes on a dead server."""
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    os.environ["MLFLOW_LOGGING_LEVEL"] = "CRITICAL"  # It would print tracebacks of errors that we report in a line.
    os.environ["MLFLOW_TRACKING_URI"] = tracking_uri  # MLflow 2 finds artifacts by this, not by the client's.
    for name in ("urllib3", "sqlalchemy", "mlflow"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def configure_helper_process(tracking_uri: str) -> None:
    """For the sampler and the finalizer, which only write runs."""
    configure_own_process(tracking_uri)
    if tracking_uri.startswith("sqlite:") and "mlflow" not in sys.modules:
        from itwin_profile.loggers.mlflow.sdk import import_lean_store

        import_lean_store()
