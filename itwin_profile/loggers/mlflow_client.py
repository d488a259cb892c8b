"""Connects to MLflow, and writes entries to a run."""

import fcntl
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from itwin_profile.errors import ProfileError
from itwin_profile.loggers.entries import Artifact, Entry, Metrics, Params, Tags
from itwin_profile.loggers.mlflow_target import SQLITE

_PROBE_TIMEOUT_S = 5
_LONGEST_KEY, _LONGEST_VALUE = 250, 5000


def configure_own_process(tracking_uri: str) -> None:
    """For processes that are ours alone. MLflow's own retries would spend four minutes on a dead server."""
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    os.environ["MLFLOW_LOGGING_LEVEL"] = "ERROR"
    os.environ["MLFLOW_TRACKING_URI"] = tracking_uri  # MLflow 2 finds artifacts by this, not by the client's.
    logging.getLogger("urllib3").setLevel(logging.ERROR)


def connect(tracking_uri: str) -> Any:
    """An `MlflowClient`. Unlike `start_run`, it never ends a run by itself."""
    from mlflow import MlflowClient

    if tracking_uri.startswith(("http://", "https://")):
        _require_answer(tracking_uri)
    elif tracking_uri.startswith(SQLITE) and "?" not in tracking_uri:
        _create_sqlite_store(Path(tracking_uri.removeprefix(SQLITE)))
    return MlflowClient(tracking_uri)


def _require_answer(tracking_uri: str) -> None:
    """One request without retries, so that a dead server is noticed at once."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(tracking_uri)
    try:
        http_request(credentials, "/health", "GET", max_retries=0, timeout=_PROBE_TIMEOUT_S)
    except Exception as error:
        cause: BaseException = error
        while cause.__context__ is not None:
            cause = cause.__context__
        raise ProfileError(f"{tracking_uri} does not answer ({cause})") from error


def _create_sqlite_store(path: Path) -> None:
    """Build the schema aside and move it into place: it takes seconds, and half of one never opens again."""
    if path.exists():
        return
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = Path(tempfile.gettempdir(), f"itwin-profile-{os.getuid()}-{zlib.crc32(bytes(path)):08x}.lock")
    with lock_path.open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # Only saves work: the other ranks of this machine wait for one.
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".new-") as folder:
                draft = Path(folder, path.name)
                engine = sqlalchemy.create_engine(f"{SQLITE}{draft}")
                with _quiet("mlflow.store.db.utils", "alembic"):
                    _initialize_tables(engine)
                engine.dispose()
                _publish(draft, path)
        lock_path.unlink(missing_ok=True)


@contextmanager
def _quiet(*logger_names: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, logger_names)}
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # Unlike a rename, this cannot replace a store that the user has just made.
    except OSError:
        if not path.exists():
            draft.rename(path)


def experiment_id(client: Any, name: str) -> str:
    """Find the experiment, or make it. Beside a SQLite store, its artifacts go to a folder next to the file."""
    from mlflow.exceptions import MlflowException

    if (experiment := client.get_experiment_by_name(name)) is None:
        uri, location = client.tracking_uri, None
        if uri.startswith(SQLITE):
            location = (Path(uri.removeprefix(SQLITE)).parent / "artifacts").as_uri()
        try:
            return str(client.create_experiment(name, location))
        except MlflowException:
            if (experiment := client.get_experiment_by_name(name)) is None:  # Else another job was faster.
                raise
    if experiment.lifecycle_stage == "deleted":
        raise ProfileError(f"the MLflow experiment '{name}' is deleted: restore it, or choose another name")
    return str(experiment.experiment_id)


def legal_key(key: str) -> str:
    """A key that MLflow refused would block everything queued behind it."""
    parts = (re.sub(r"[^\w. -]", "_", part) for part in str(key)[:_LONGEST_KEY].split("/") if part.strip("."))
    return "/".join(parts).lstrip(".") or "_"


class RunWriter:
    """Writes entries to one run, in as few requests as MLflow allows."""

    def __init__(self, client: Any, run: Any) -> None:
        self.client = client
        self.run_id: str = run.info.run_id
        self._params: dict[str, str] = dict(run.data.params)

    def write(self, entries: Sequence[Entry]) -> None:
        """Tags arrive last, so one of them can say that the rest has arrived."""
        from mlflow.entities import Metric, Param, RunTag

        metrics, tags = [], {}
        params: dict[str, str] = {}
        for entry in entries:
            if isinstance(entry, Metrics):
                metrics += [
                    Metric(legal_key(key), value, entry.timestamp_ms, entry.step) for key, value in entry.values.items()
                ]
            elif isinstance(entry, Artifact):
                self._upload(entry)
            else:
                values = {legal_key(key): value[:_LONGEST_VALUE] for key, value in entry.values.items()}
                if isinstance(entry, Tags):
                    tags.update(values)
                elif isinstance(entry, Params):
                    for key, value in values.items():
                        if {**self._params, **params}.get(key, value) != value:
                            tags[legal_key(f"changed_param.{key}")] = value  # MLflow cannot change a param.
                        elif key not in self._params:
                            params[key] = value
        if params:  # On their own: one that someone else has just set would cost the batch its metrics.
            self._write_params([Param(*each) for each in params.items()])
        if metrics or tags:
            self.client.log_batch(self.run_id, metrics, tags=[RunTag(*each) for each in tags.items()], synchronous=True)

    def _write_params(self, params: list[Any]) -> None:
        try:
            self.client.log_batch(self.run_id, params=params, synchronous=True)
        except Exception:
            with suppress(Exception):
                self._params.update(self.client.get_run(self.run_id).data.params)
            raise
        self._params.update({param.key: param.value for param in params})

    def _upload(self, artifact: Artifact) -> None:
        path = Path(artifact.path)
        if path.is_dir():
            self.client.log_artifacts(self.run_id, str(path), "/".join(filter(None, [artifact.folder, path.name])))
        elif path.exists():  # A recording may have been copied without it.
            self.client.log_artifact(self.run_id, str(path), artifact.folder)
