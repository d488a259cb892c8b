"""Lightning's loggers, as destinations for the samples of every rank."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from itwin_profile.common.log import suppress_and_warn
from itwin_profile.common.ranks import Rank
from itwin_profile.integrations.tracking_config import LoggerSpec, TrackingConfig
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.entries import Metrics
from itwin_profile.loggers.mlflow.target import MLflowTarget

_KINDS = {"MLFlowLogger": "mlflow", "TensorBoardLogger": "tensorboard", "CSVLogger": "csv", "WandbLogger": "wandb"}


def kind_of(logger: Any) -> str | None:
    """By name, because `lightning` and `pytorch_lightning` each have their own classes."""
    return next((_KINDS[kind.__name__] for kind in type(logger).__mro__ if kind.__name__ in _KINDS), None)


def find_trackers(loggers: Iterable[Any], rank: Rank) -> TrackingConfig:
    """For rank 0. Elsewhere the loggers have no run, and would guess another version for their folder."""
    mlflow, specs = None, []
    for logger in loggers:
        kind = kind_of(logger)
        with suppress_and_warn(f"GPU metrics do not go to the {type(logger).__name__}"):
            if kind == "mlflow":
                target = MLflowTarget.of_job_run(logger.experiment.tracking_uri, logger.run_id, rank)
                mlflow = mlflow or replace(target, experiment_id=logger.experiment_id)
            elif kind == "wandb":
                specs.append(LoggerSpec.beside_wandb_run(logger.experiment))
            elif kind is not None:
                specs.append(LoggerSpec.in_folder(kind, logger.log_dir))
    return TrackingConfig(mlflow, tuple(specs))


def own_tracking_uri(loggers: Iterable[Any]) -> str | None:
    """Needed only for a URI with a password in it, which rank 0 does not pass on."""
    return next((getattr(member, "_tracking_uri", None) for member in loggers if kind_of(member) == "mlflow"), None)


class LightningBuffer(Logger):
    """Holds samples for Lightning's loggers of any other kind, which may only be called from the training thread."""

    stays_in_trainer = True

    def __init__(self) -> None:
        self._waiting: deque[dict[str, float]] = deque(maxlen=100_000)

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Only samples are passed on."""

    def log_metrics(self, metrics: Metrics) -> None:
        self._waiting.append(metrics.values)

    def pass_on(self, trainer: Any) -> None:
        """At the trainer's step, as its own metrics are: some loggers refuse a step that goes back."""
        while self._waiting:
            sample = self._waiting.popleft()
            for logger in (member for member in trainer.loggers if kind_of(member) is None):
                with suppress_and_warn(f"GPU metrics do not go to the {type(logger).__name__}"):
                    logger.log_metrics(dict(sample), step=trainer.global_step)
