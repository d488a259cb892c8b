"""One rank's part of `NeuralNetClassifier.fit`. The same code runs locally and on a worker."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from itwin_profile.integrations.dask.data import TorchDataLoader
from itwin_profile.integrations.dask.environment import DaskClusterEnvironment
from itwin_profile.integrations.dask.placement import RankInfo
from itwin_profile.integrations.dask.prediction import class_scores
from itwin_profile.integrations.lightning import GPUMonitorCallback

Epoch = dict[str, float]


@dataclass(frozen=True)
class FitConfig:
    """All that a fit needs, on any worker."""

    model: nn.Module
    data: TorchDataLoader
    epochs: int
    optimizer: Callable[..., torch.optim.Optimizer]
    lr: float
    criterion: Callable[..., torch.Tensor] | None
    seed: int
    trainer_arguments: dict[str, Any]
    verbose: bool


@dataclass(frozen=True)
class Trained:
    """A fit's result."""

    weights: dict[str, Any]
    history: list[Epoch]


def train(fit_config: FitConfig, meta: RankInfo | None = None) -> Trained | None:
    """Only the first rank returns anything: DDP has kept the others' weights the same."""
    rank = meta.rank if meta else 0
    model = fit_config.model
    module = model if trains_itself(model) else _Supervised(fit_config)
    assert isinstance(module, LightningModule)
    history = _History(fit_config.epochs, is_printed=fit_config.verbose and rank == 0)
    arguments: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **(DaskClusterEnvironment().trainer_arguments() if meta else _alone()),
        **fit_config.trainer_arguments,
    }
    given = arguments.pop("callbacks", None) or []
    callbacks = [*([given] if isinstance(given, Callback) else given), history]
    if not any(isinstance(callback, GPUMonitorCallback) for callback in callbacks):
        callbacks.append(GPUMonitorCallback())
    with seeded(fit_config.seed + rank), _quiet_lightning():
        try:
            Trainer(max_epochs=fit_config.epochs, callbacks=callbacks, **arguments).fit(module.train(), fit_config.data)
        finally:
            module.trainer = None
    return Trained(model.cpu().state_dict(), history.epochs) if rank == 0 else None


def trains_itself(model: nn.Module) -> bool:
    return isinstance(model, LightningModule) and is_overridden("training_step", model)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and leave the CPU's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def _alone() -> dict[str, Any]:
    """Naming the environment keeps Lightning from taking a Slurm allocation's other tasks for its ranks."""
    from lightning.fabric.plugins.environments.lightning import LightningEnvironment

    return {"accelerator": "auto", "devices": 1, "plugins": [LightningEnvironment()]}


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its banners and tips are about a Trainer and loaders that the user did not write."""
    # The packages share one logger for these: that of whichever was imported last.
    packages = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
    loggers = [logging.getLogger(name) for name in packages]
    levels = [member.level for member in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|have no `val_dataloader`)")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for each, level in zip(loggers, levels, strict=True):
                each.setLevel(level)


class _Supervised(LightningModule):
    """The training loop for a model that has none."""

    def __init__(self, fit_config: FitConfig) -> None:
        super().__init__()
        self.model = fit_config.model
        self.criterion = fit_config.criterion or nn.CrossEntropyLoss()
        self._optimizer, self._lr = fit_config.optimizer, fit_config.lr

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        features, labels = batch
        return self.criterion(class_scores(self.model(features)), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer([parameter for parameter in self.parameters() if parameter.requires_grad], lr=self._lr)


class _History(Callback):
    """Each epoch's mean loss over all ranks."""

    def __init__(self, most_epochs: int, is_printed: bool) -> None:
        self.epochs: list[Epoch] = []
        self._most_epochs, self._is_printed = most_epochs, is_printed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Summed on the device: reading a loss would make the CPU wait for the GPU at every step.
        self._loss_sum, self._rows = torch.zeros((), device=pl_module.device), 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (loss := outputs.get("loss") if isinstance(outputs, dict) else outputs) is not None:
            # Lightning has divided the loss by the number of batches that it accumulates.
            self._loss_sum += loss.detach() * (len(batch[0]) * trainer.accumulate_grad_batches)
            self._rows += len(batch[0])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        totals = torch.stack([self._loss_sum, self._loss_sum.new_tensor(self._rows)])
        loss_sum, rows = trainer.strategy.reduce(totals, reduce_op="sum").tolist()
        number = trainer.current_epoch + 1
        self.epochs.append({"epoch": number, **({"loss": loss_sum / rows} if rows else {})})
        if self._is_printed:
            print(f"epoch {number}/{self._most_epochs}" + (f": loss {loss_sum / rows:.4g}" if rows else ""), flush=True)
