"""The client that is built on the mlflow package, whose import takes seconds and 100 MB."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import starmap
from pathlib import Path
from typing import Any

from itwin_profile.common.files import publishing
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.machine import machine_lock
from itwin_profile.loggers.mlflow.client import Experiment, Point, Run, tracker_error
from itwin_profile.loggers.mlflow.target import EMBEDDED_STORE, SQLITE

_DATA_LIBRARIES = ("pandas", "pyarrow", "scipy", "polars")


class _WithoutDataLibraries:
    """MLflow imports these wherever they are installed, for its models and datasets. That takes 80 MB."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *where: Any) -> None:
        if name in _DATA_LIBRARIES and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"{name} is left out", name=name)


def import_lean_store() -> None:
    """For a process of our own that will write to a SQLite store."""
    sys.meta_path.insert(0, finder := _WithoutDataLibraries())
    try:
        with suppress_and_log("MLflow cannot do without its data libraries"):
            import_module("mlflow.store.tracking.sqlalchemy_store")
    finally:
        sys.meta_path.remove(finder)


class SDKClient:
    """Serves any tracker that MLflow itself can. `client.Client` has the contract."""

    def __init__(self, tracking_uri: str) -> None:
        from mlflow import MlflowClient

        self.tracking_uri = tracking_uri
        is_plain_file = tracking_uri.startswith(SQLITE) and "?" not in tracking_uri
        self._store_file = Path(tracking_uri.removeprefix(SQLITE)) if is_plain_file else None
        if self._store_file:
            _create_sqlite_store(self._store_file)
        self._mlflow = _call(MlflowClient, tracking_uri)

    def find_experiment(self, name: str) -> Experiment | None:
        found = _call(self._mlflow.get_experiment_by_name, self._full_name(name))
        return found and Experiment(str(found.experiment_id), found.lifecycle_stage == "deleted")

    def create_experiment(self, name: str) -> str:
        """Beside a SQLite store, its artifacts go to a folder next to the file."""
        location = (self._store_file.parent / "artifacts").as_uri() if self._store_file else None
        return str(_call(self._mlflow.create_experiment, self._full_name(name), location))

    def experiment_names(self) -> dict[str, str]:
        return {each.experiment_id: each.name for each in _all_pages(self._mlflow.search_experiments)}

    def get_run(self, run_id: str) -> Run:
        return _run(_call(self._mlflow.get_run, run_id))

    def search_runs(self, experiment_ids: list[str], query: str) -> Iterator[Run]:
        return map(_run, _all_pages(self._mlflow.search_runs, experiment_ids, query))

    def create_run(self, experiment_id: str, name: str | None, start_ms: int, tags: dict[str, str]) -> Run:
        return _run(_call(self._mlflow.create_run, experiment_id, start_ms, tags, name))

    def timestamps_ms(self, run_id: str, key: str) -> set[int]:
        return {point.timestamp for point in _call(self._mlflow.get_metric_history, run_id, key)}

    def set_status(self, run_id: str, status: str, end_ms: int | None = None) -> None:
        from mlflow.entities import RunStatus

        # set_terminated would also print the run's URL on the user's stdout.
        _call(self._mlflow._tracking_client.store.update_run_info, run_id, RunStatus.from_string(status), end_ms, None)

    def delete_run(self, run_id: str) -> None:
        _call(self._mlflow.delete_run, run_id)

    def log_batch(self, run_id: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        parts = list(starmap(Metric, points)), list(starmap(Param, params.items())), list(starmap(RunTag, tags.items()))
        _call(self._mlflow.log_batch, run_id, *parts, synchronous=True)

    def list_artifacts(self, run: Run, folder: str) -> dict[str, int]:
        found = _call(self._mlflow.list_artifacts, run.run_id, folder)
        return {Path(each.path).name: each.file_size or 0 for each in found}

    def upload_artifact(self, run: Run, path: Path, folder: str) -> None:
        _call(self._mlflow.log_artifact, run.run_id, str(path), folder or None)

    def download_artifact(self, run: Run, name: str, into: Path) -> None:
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        # Some releases keep the file's folders below the destination, and some do not.
        os.replace(_call(self._mlflow.download_artifacts, run.run_id, name, str((into / name).parent)), into / name)

    def _full_name(self, name: str) -> str:
        """On Databricks an experiment's name is a path. A plain name goes into the user's own folder."""
        if not self.tracking_uri.startswith("databricks") or name.startswith("/"):
            return name
        from mlflow.utils.databricks_utils import get_databricks_host_creds
        from mlflow.utils.rest_utils import http_request_safe

        credentials = _call(get_databricks_host_creds, self.tracking_uri)
        user = _call(http_request_safe, credentials, "/api/2.0/preview/scim/v2/Me", "GET").json()["userName"]
        return f"/Users/{user}/{name}"


def _call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return method(*args, **kwargs)
    except MlflowException as error:
        # MLflow takes an answer that is not its own JSON for an internal error, whatever its status.
        status = re.search(r"failed with error code (\d+) != ", error.message)
        number, code = (int(status[1]), None) if status else (error.get_http_status_code(), error.error_code)
        raise tracker_error(number, code, error.message) from error


def _all_pages(search: Callable[..., Any], *args: Any) -> Iterator[Any]:
    token = None
    while True:
        yield from (page := _call(search, *args, page_token=token))
        if not (token := page.token):
            return


def _run(run: Any) -> Run:
    from mlflow.utils.proto_json_utils import message_to_json

    return Run.from_json(json.loads(message_to_json(run.to_proto())))


def _create_sqlite_store(path: Path) -> None:
    """Build the schema aside and move it into place: it takes seconds, and half of one never opens again."""
    if path.exists():
        return
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    # The default store gets copies of the recordings, and is as private as they are.
    path.parent.mkdir(0o700 if path.match(EMBEDDED_STORE) else 0o777, parents=True, exist_ok=True)
    with machine_lock(str(path)):  # Only saves work: the other ranks of this machine wait for one.
        if not path.exists():
            with publishing(path, replaces=False) as draft:  # The user may just have made a store there.
                engine = sqlalchemy.create_engine(f"{SQLITE}{draft}")
                with _quiet("mlflow.store.db.utils", "alembic"):
                    _initialize_tables(engine)
                engine.dispose()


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
