"""Where in MLflow a rank's data belongs. Nothing here imports mlflow."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from itwin_profile.loggers.base import DEFAULT_EXPERIMENT
from itwin_profile.ranks import Rank

SQLITE = "sqlite:///"


@dataclass(frozen=True)
class MLflowTarget:
    tracking_uri: str
    experiment_name: str = DEFAULT_EXPERIMENT
    run_name: str | None = None
    run_description: str | None = None
    run_id: str | None = None  # the worker run, where the caller has one
    parent_run_id: str | None = None  # the job run, likewise
    first_rank: int = 0  # the rank that makes the job run
    owns_runs: bool = True  # False where the trainer's own log makes and ends them

    @property
    def is_on_disk(self) -> bool:
        return self.tracking_uri.startswith((SQLITE, "file:", "/"))

    def job_run_id(self, rank: Rank) -> str | None:
        """The job run's id, if every rank is sure to know it."""
        return self.parent_run_id or (self.run_id if rank.world_size == 1 else None)

    def joining_active_run(self, rank: Rank) -> "MLflowTarget":
        """A single process writes into the active run. For several, it is the job run."""
        mlflow = sys.modules.get("mlflow")
        run = mlflow.active_run() if mlflow and not (self.run_id or self.parent_run_id) else None
        if mlflow is None or run is None or absolute_uri(mlflow.get_tracking_uri()) != self.tracking_uri:
            return self
        if rank.world_size == 1 or (run.info.run_name or "").startswith("worker_"):
            return replace(self, run_id=run.info.run_id)
        return replace(self, parent_run_id=run.info.run_id)

    def ui_command(self) -> str:
        program = ["mlflow"] if shutil.which("mlflow") else [sys.executable, "-m", "mlflow"]
        return shlex.join([*program, "ui", "--backend-store-uri", self.tracking_uri])


def configured_tracking_uri() -> str | None:
    """The URI that the user's own MLflow calls go to, if the user has chosen one."""
    mlflow = sys.modules.get("mlflow")
    if mlflow and (mlflow.active_run() or mlflow.is_tracking_uri_set()):
        return absolute_uri(mlflow.get_tracking_uri())
    return absolute_uri(uri) if (uri := os.environ.get("MLFLOW_TRACKING_URI")) else None


def has_active_run() -> bool:
    mlflow = sys.modules.get("mlflow")
    return bool(mlflow and mlflow.active_run())


def absolute_uri(uri: str | Path) -> str:
    """So that the URI means the same from another working directory."""
    uri = str(uri)
    if uri.startswith(SQLITE):
        return SQLITE + os.path.abspath(uri.removeprefix(SQLITE))
    return uri if ":" in uri or uri == "databricks" else os.path.abspath(uri)
