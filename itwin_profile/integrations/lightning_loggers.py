"""Lightning's loggers, as destinations for the samples of every rank."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from itwin_profile.integrations.trackers import MLflowPlace, Outlet, Trackers
from itwin_profile.integrations.watch import tolerating
from itwin_profile.loggers.mlflow_target import absolute_uri

_KINDS = {"MLFlowLogger": "mlflow", "TensorBoardLogger": "tensorboard", "CSVLogger": "csv", "WandbLogger": "wandb"}


def kind_of(logger: Any) -> str | None:
    """By name, because `lightning` and `pytorch_lightning` each have their own classes."""
    return next((_KINDS[kind.__name__] for kind in type(logger).__mro__ if kind.__name__ in _KINDS), None)


def find_trackers(loggers: Iterable[Any]) -> Trackers:
    """For rank 0. Elsewhere the loggers have no run, and would guess another version for their folder."""
    mlflow, outlets = None, []
    for logger in loggers:
        kind = kind_of(logger)
        with tolerating(f"GPU metrics do not go to the {type(logger).__name__}"):
            if kind == "mlflow":
                mlflow = mlflow or MLflowPlace(absolute_uri(logger.experiment.tracking_uri), logger.run_id)
            elif kind == "wandb":
                outlets.append(Outlet.beside_wandb_run(logger.experiment))
            elif kind is not None:
                outlets.append(Outlet.in_folder(kind, logger.log_dir))
    return Trackers(mlflow, tuple(outlets))


def own_tracking_uri(loggers: Iterable[Any]) -> str | None:
    """Needed only for a URI with a password in it, which rank 0 does not pass on."""
    return next((getattr(each, "_tracking_uri", None) for each in loggers if kind_of(each) == "mlflow"), None)


class LightningRelay:
    """Holds samples for loggers of any other kind, which may only be called from the training thread."""

    log_on_workers = 0

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, float]] = deque(maxlen=100_000)

    def log(self, item: float, identifier: str, kind: str = "metric", **kwargs: Any) -> None:
        if kind == "metric":
            self._waiting.append((identifier, item))

    def pass_on(self, trainer: Any) -> None:
        """At the trainer's step, as its own metrics are: some loggers refuse a step that goes back."""
        while self._waiting:
            sample: dict[str, float] = {}
            while self._waiting and self._waiting[0][0] not in sample:
                sample.update([self._waiting.popleft()])
            for logger in trainer.loggers:
                if kind_of(logger) is None:
                    with tolerating(f"GPU metrics do not go to the {type(logger).__name__}"):
                        logger.log_metrics(dict(sample), step=trainer.global_step)
