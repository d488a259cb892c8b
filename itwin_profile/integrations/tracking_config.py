"""The job and trackers of a framework's trainer, which rank 0 alone knows, and how it tells the other ranks.

They go through the process group's key-value store. A collective would hang training for ever if one rank
had no callback; this wait ends.
"""

import itertools
import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from itwin_profile.common.ranks import JobIdentity
from itwin_profile.errors import ProfileError
from itwin_profile.loggers import Logger, TensorBoardLogger, WandBLogger
from itwin_profile.loggers.base import ALL_RANKS, DEFAULT_EXPERIMENT
from itwin_profile.loggers.csv import CSVLogger
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.loggers.wandb import mode_of

MAX_WAIT_S = 30.0
_numbers = itertools.count()


@dataclass(frozen=True)
class LoggerSpec:
    """A tracker other than MLflow."""

    kind: str  # csv, tensorboard or wandb
    folder: str
    project: str = DEFAULT_EXPERIMENT
    entity: str | None = None
    group: str | None = None
    offline: bool = False
    is_disabled: bool = False

    @classmethod
    def in_folder(cls, kind: str, folder: Any) -> "LoggerSpec":
        if "://" in str(folder):
            raise ProfileError(f"{folder} is not a local folder")
        return cls(kind, str(Path(folder).absolute()))

    @classmethod
    def beside_wandb_run(cls, run: Any) -> "LoggerSpec":
        if mode_of(run) == "disabled":
            return cls("wandb", "", is_disabled=True)
        folder, project = str(Path(run.settings.root_dir).absolute()), run.project or "uncategorized"
        return cls("wandb", folder, project, run.entity or None, run.group or run.id, bool(run.offline))

    def logger(self) -> Logger:
        if self.kind == "csv":
            return CSVLogger(self.folder)
        if self.kind == "tensorboard":
            board = TensorBoardLogger(self.folder, log_on_workers=ALL_RANKS)
            board.has_folder_per_job = False
            return board
        logger = WandBLogger(
            self.folder, self.project, "epoch", ALL_RANKS, self.offline, group=self.group, entity=self.entity
        )
        logger.savedir = Path(self.folder)  # W&B adds a folder `wandb` itself, which `wandb sync` then finds.
        return logger


@dataclass(frozen=True)
class TrackingConfig:
    """Where every rank's samples go, and under which job."""

    mlflow: MLflowTarget | None = None
    loggers: tuple[LoggerSpec, ...] = ()
    job: JobIdentity | None = None

    def share(self) -> None:
        """On rank 0."""
        key, target = _next_key(), self.mlflow and self.mlflow.for_all_ranks().to_json()
        if (store := _store()) is not None:
            text = json.dumps({**asdict(self), "mlflow": target})
            for rank in range(1, sys.modules["torch.distributed"].get_world_size()):
                store.set(f"{key}/{rank}", text)

    @classmethod
    def receive(cls, own_tracking_uri: str | None) -> "TrackingConfig | None":
        """None where there is no process group, or rank 0 says nothing in time."""
        key, deadline = _next_key(), time.monotonic() + MAX_WAIT_S
        if (store := _store()) is None:
            return None
        key += f"/{sys.modules['torch.distributed'].get_rank()}"
        while not (text := store.compare_set(key, "", "")):  # Unlike `get`, this does not block.
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        store.delete_key(key)  # torchrun's store outlives a restart, and its nodes agree on no count of those.
        told = json.loads(text)
        target = told["mlflow"] and MLflowTarget.from_json(told["mlflow"], own_tracking_uri)
        return cls(target, tuple(LoggerSpec(**member) for member in told["loggers"]), JobIdentity(**told["job"]))


def _next_key() -> str:
    """Every rank makes the same calls in the same order."""
    return f"itwin_profile/tracking/{next(_numbers)}"


def _store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.distributed_c10d._get_default_store()
