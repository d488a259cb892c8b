"""`MLFlowLogger`, for the samples and for what the user logs."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from itwin_profile.common.paths import checked_path
from itwin_profile.common.ranks import Rank
from itwin_profile.common.redaction import redact_params
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.base import ALL_RANKS, DEFAULT_EXPERIMENT, DEFAULT_SAVEDIR, Logger, subfolder
from itwin_profile.loggers.entries import Artifact, Entry, Metrics, Params
from itwin_profile.loggers.files import save_item, save_mlflow_model
from itwin_profile.loggers.mlflow.client import connect
from itwin_profile.loggers.mlflow.runs import DESCRIPTION_TAG, MADE_TAG, experiment_of
from itwin_profile.loggers.mlflow.target import (
    EMBEDDED_STORE,
    PARENT_TAG,
    SQLITE,
    MLflowTarget,
    absolute_uri,
    configured_tracking_uri,
    resolve_target,
)
from itwin_profile.loggers.mlflow.writer import RunWriter
from itwin_profile.settings import Settings

_ATTEMPTS = 5  # of each request that the user waits for


class RunLog(Protocol):
    """Where an open `MLFlowLogger` puts its entries."""

    @property
    def target(self) -> MLflowTarget:
        """Where a sampler of the same process should write."""

    @property
    def run_id(self) -> str | None: ...

    def write(self, entry: Entry) -> None: ...

    def staging_folder(self) -> AbstractContextManager[Path]:
        """An empty folder for the files of one entry."""

    def close(self, failed: bool) -> None: ...


class MLFlowLogger(Logger):
    """Logs to `tracking_uri`, else to MLFLOW_TRACKING_URI, else to a SQLite store in `savedir`/mlflow."""

    def __init__(
        self,
        savedir: str | Path = DEFAULT_SAVEDIR,
        experiment_name: str = DEFAULT_EXPERIMENT,
        tracking_uri: str | None = None,
        run_description: str | None = None,
        run_name: str | None = None,
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] = ALL_RANKS,
    ) -> None:
        super().__init__(subfolder(savedir, "mlflow"), log_freq, log_on_workers)
        if experiment_name is None or not str(experiment_name).strip():
            raise ConfigError("experiment_name must not be empty")
        self.experiment_name = str(experiment_name)
        if tracking_uri and (str(tracking_uri).startswith(SQLITE) or "://" not in str(tracking_uri)):
            checked_path("tracking_uri", str(tracking_uri).removeprefix(SQLITE))
        self._tracking_uri = absolute_uri(tracking_uri) if tracking_uri else None
        self.run_description = run_description
        self.run_name = run_name
        self._log: RunLog | None = None
        self._has_failed = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_log": None, "is_initialized": False}

    @property
    def tracking_uri(self) -> str:
        return self._tracking_uri or configured_tracking_uri() or f"{SQLITE}{self.savedir.parent / EMBEDDED_STORE}"

    @property
    def run_id(self) -> str | None:
        return self._log.run_id if self._log else self._run_id

    @run_id.setter
    def run_id(self, run_id: str | None) -> None:
        self._run_id = run_id

    @property
    def target(self) -> MLflowTarget:
        if self._log is not None:
            return self._log.target
        ranks = [self.log_on_workers] if isinstance(self.log_on_workers, int) else self.log_on_workers
        first_rank, uri = max(min(ranks, default=0), 0), self.tracking_uri
        target = MLflowTarget(uri, self.experiment_name, self.run_name, self.run_description)
        if self.experiment_name == DEFAULT_EXPERIMENT:  # The user chose none here, so MLflow's own variables do.
            name, number = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
            number = number if uri == configured_tracking_uri() else None  # An id belongs to one tracker.
            target = replace(target, experiment_name=name or DEFAULT_EXPERIMENT, experiment_id=number or None)
        return replace(target, first_rank=first_rank, log_on_workers=self.log_on_workers)

    def announce(self) -> None:
        """Tell the user how to browse the embedded store, if that is the tracker."""
        self.target.announce(Rank(self.worker_rank), Settings())

    def log_through(self, log: RunLog, rank: int) -> None:
        """Open the logger on a log that someone else delivers, in place of `create_logger_context`."""
        super().create_logger_context(rank)
        self._log, self._has_failed = log, False

    def create_logger_context(
        self,
        rank: int = 0,
        run_id: str | None = None,
        parent_run_id: str | None = None,
        run_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Write to `run_id`; else to a new child of `parent_run_id`; else to the active run; else to a new one."""
        if self.is_initialized:
            return
        self.worker_rank = rank
        if not self.should_log():
            super().create_logger_context(rank)
            return
        self.announce()
        target = resolve_target(self, Rank(rank), run_id, parent_run_id) or self.target
        log = _DirectLog(target, run_name or (f"worker_{rank}" if parent_run_id else target.run_name))
        self.experiment_id = log.experiment_id
        self.log_through(log, rank)

    def mark_failed(self) -> None:
        self._has_failed = True

    def destroy_logger_context(self) -> None:
        super().destroy_logger_context()
        if (log := self._log) is not None:
            self._log = None
            log.close(self._has_failed)
            self._run_id = log.run_id

    def save_hyperparameters(self, params: Mapping[str, Any]) -> None:
        if self._accepts("param") and self._log:
            self._log.write(Params(redact_params(params)))

    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not self._accepts(kind, batch_idx) or self._log is None:
            return
        if kind == "metric":
            self._log.write(Metrics({identifier: float(item)}, int(step or 0), int(time.time() * 1e3)))
        elif kind == "param":
            self.save_hyperparameters({identifier: item})
        else:
            with self._log.staging_folder() as folder:
                is_model = kind == "model"
                path = (
                    save_mlflow_model(item, identifier, folder)
                    if is_model
                    else save_item(item, identifier, kind, folder)
                )
                self._log.write(Artifact(str(path), "/".join(path.relative_to(folder).parts[:-1]) or None))


class _DirectLog:
    """Calls MLflow at once. A run that it makes is the active one, for the user's own `mlflow.log_*` calls."""

    def __init__(self, target: MLflowTarget, run_name: str | None) -> None:
        import mlflow

        client, parent_id = connect(target.tracking_uri, _ATTEMPTS), target.parent_run_id
        self._is_ours = not target.run_id
        self._is_active = self._is_ours and mlflow.active_run() is None
        if target.run_id:
            run = client.get_run(target.run_id)
        else:
            tags = {PARENT_TAG: parent_id, DESCRIPTION_TAG: target.run_description, MADE_TAG: "true"}
            experiment = client.get_run(parent_id).experiment_id if parent_id else experiment_of(client, target)
            given = {**target.with_source_tags().source_tags, **{key: value for key, value in tags.items() if value}}
            run = client.create_run(str(experiment), run_name, round(time.time() * 1e3), given)
        # An active run is joined by the usual rule, under which several ranks may write below it.
        self.target = replace(target, parent_run_id=None) if self._is_active else replace(target, run_id=run.run_id)
        if self._is_active:
            self._uri_before = configured_tracking_uri()
            mlflow.set_tracking_uri(target.tracking_uri)
            mlflow.start_run(run.run_id, run.experiment_id)
        self.run_id, self.experiment_id = run.run_id, run.experiment_id
        self._writer = RunWriter(client, run)

    def write(self, entry: Entry) -> None:
        if isinstance(entry, Artifact):
            self._writer.upload(entry)
        else:
            self._writer.write([entry])

    @contextmanager
    def staging_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)

    def close(self, failed: bool) -> None:
        import mlflow

        status = "FAILED" if failed else "FINISHED"
        active = mlflow.active_run()
        if self._is_active and active and active.info.run_id == self.run_id:
            mlflow.end_run(status)
            mlflow.set_tracking_uri(self._uri_before)
        elif self._is_ours:  # A run that the user has opened since is theirs to end.
            self._writer.client.set_status(self.run_id, status, round(time.time() * 1e3))
