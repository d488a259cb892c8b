"""The trackers of a framework's trainer, as plain data that rank 0 can pass to the other ranks."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from itwin_profile.errors import ProfileError
from itwin_profile.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandBLogger
from itwin_profile.loggers.base import ALL_RANKS, DEFAULT_EXPERIMENT
from itwin_profile.loggers.csv import CSVLogger
from itwin_profile.loggers.mlflow_target import absolute_uri, configured_tracking_uri
from itwin_profile.ranks import Rank
from itwin_profile.redaction import redact


@dataclass(frozen=True)
class MLflowPlace:
    """A job's run, or with no `run_id` the experiment in which rank 0 makes one."""

    tracking_uri: str
    run_id: str | None = None
    experiment_name: str = DEFAULT_EXPERIMENT

    @classmethod
    def of_active_run(cls) -> "MLflowPlace | None":
        mlflow = sys.modules.get("mlflow")
        if mlflow is None or (run := mlflow.active_run()) is None:
            return None
        return cls(absolute_uri(mlflow.get_tracking_uri()), run.info.run_id)

    def without_secrets(self) -> "MLflowPlace":
        return replace(self, tracking_uri=redact(self.tracking_uri))

    def with_secrets(self, own_uri: str | None = None) -> "MLflowPlace":
        """Each rank has the credentials already, so they never travel."""
        known = filter(None, (own_uri, configured_tracking_uri()))
        return next((replace(self, tracking_uri=uri) for uri in known if redact(uri) == self.tracking_uri), self)

    def logger(self) -> MLFlowLogger:
        return MLFlowLogger(experiment_name=self.experiment_name, tracking_uri=self.tracking_uri)

    def run_ids(self, rank: Rank) -> tuple[str | None, str | None]:
        """The worker run and the job run: one process writes into the run, and several write below it."""
        return (self.run_id, None) if rank.world_size == 1 else (None, self.run_id)


@dataclass(frozen=True)
class Outlet:
    """A tracker other than MLflow."""

    kind: str  # csv, tensorboard or wandb
    folder: str
    project: str = DEFAULT_EXPERIMENT
    entity: str | None = None
    group: str | None = None
    offline: bool = False

    @classmethod
    def in_folder(cls, kind: str, folder: Any) -> "Outlet":
        if "://" in str(folder):
            raise ProfileError(f"{folder} is not a local folder")
        return cls(kind, str(Path(folder).absolute()))

    @classmethod
    def beside_wandb_run(cls, run: Any) -> "Outlet":
        folder, project = str(Path(run.settings.root_dir).absolute()), run.project or "uncategorized"
        return cls("wandb", folder, project, run.entity or None, run.group or run.id, bool(run.offline))

    def logger(self) -> Logger:
        if self.kind == "csv":
            return CSVLogger(self.folder)
        if self.kind == "tensorboard":
            return TensorBoardLogger(self.folder, log_on_workers=ALL_RANKS)
        logger = WandBLogger(
            self.folder, self.project, "epoch", ALL_RANKS, self.offline, group=self.group, entity=self.entity
        )
        logger.savedir = Path(self.folder)  # W&B adds a folder `wandb` itself, which `wandb sync` then finds.
        return logger


@dataclass(frozen=True)
class Trackers:
    mlflow: MLflowPlace | None = None
    outlets: tuple[Outlet, ...] = ()
