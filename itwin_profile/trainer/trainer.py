"""`TorchTrainer`: supervised training, with a method to override for each part of it."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from itwin_profile.backends.registry import check_backend
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.collection import LoggersCollection
from itwin_profile.loggers.mlflow.target import other_loggers
from itwin_profile.monitor import GPUMonitor
from itwin_profile.monitor.decorator import measure_gpu_utilization
from itwin_profile.monitor.phases import phase, step
from itwin_profile.settings import Settings
from itwin_profile.trainer import checkpoints
from itwin_profile.trainer.config import LOSSES, OPTIMIZERS, TrainingConfig, switch, whole_number
from itwin_profile.trainer.strategies import SingleProcessStrategy, make_strategy
from itwin_profile.trainer.tracking import Tracking

_EXHAUSTED = object()


class TorchTrainer:
    """A supervised trainer: call `execute`. `settings` are the monitor's; docs/trainer.md has the rest."""

    def __init__(
        self,
        config: Mapping[str, Any] | TrainingConfig | None = None,
        epochs: int = 1,
        model: nn.Module | None = None,
        strategy: str | SingleProcessStrategy | None = "ddp",
        logger: Any = None,
        measure_gpu_data: bool = False,
        run_name: str | None = None,
        checkpoints_location: str | Path | None = None,
        checkpoint_every: int = 1,
        from_checkpoint: str | Path | None = None,
        resume: bool = False,
        random_seed: int = 0,
        progress_bar: bool = True,
        **settings: Any,
    ) -> None:
        check_backend(Settings.resolve(settings))
        other_loggers(logger, Rank())  # Refuses what is no logger.
        if not isinstance(model, nn.Module | None):
            raise ConfigError(f"model must be a torch.nn.Module, not {model!r}")
        if not isinstance(config, TrainingConfig):
            config = TrainingConfig.from_mapping({} if config is None else config, type(self) is not TorchTrainer)
        self.config = config
        self.epochs = whole_number("epochs", epochs, 1)
        self.model: Any = model
        self.strategy = make_strategy(strategy)
        self.logger = LoggersCollection(logger) if isinstance(logger, list) else logger
        self.measure_gpu_data = switch("measure_gpu_data", measure_gpu_data)
        self.monitor_settings = settings
        self.run_name = None if run_name is None else str(run_name)
        self.checkpoints_location = Path(str(checkpoints_location)) if checkpoints_location else None
        self.checkpoint_every = whole_number("checkpoint_every", checkpoint_every, 1)
        self.random_seed = whole_number("random_seed", random_seed, 0)
        self.progress_bar = switch("progress_bar", progress_bar)
        self._resumed = self._checkpoint_to_resume(from_checkpoint, switch("resume", resume))

        self.current_epoch = self.train_glob_step = 0
        self.best_validation_loss = math.inf
        self.gpu_monitor: GPUMonitor | None = None  # set by the decorator
        self._tracking: Tracking | None = None

    @property
    def device(self) -> torch.device:
        return self.strategy.device()

    @property
    def monitored_job(self) -> JobIdentity | None:
        return self._tracking.job if self._tracking else None

    @property
    def resolved_settings(self) -> Settings | None:
        return self._tracking.settings if self._tracking else None

    @property
    def mlflow_train_run_id(self) -> str | None:
        """The job run; None while the tracker has not answered."""
        return self._tracking.log.job_run_id if self._tracking and self._tracking.log else None

    @property
    def mlflow_worker_run_id(self) -> str | None:
        return self._tracking.log.run_id if self._tracking and self._tracking.log else None

    def execute(self, train_dataset: Any = None, validation_dataset: Any = None) -> Any:
        """Set up, `train`, and finish the job's runs. Returns the trained model."""
        torch.manual_seed(self.random_seed)
        self.strategy.init()
        try:
            self.create_dataloaders(train_dataset, validation_dataset)
            self.create_model_loss_optimizer()
            if self._resumed is not None:
                self.load_state(self._resumed)
            self._train_and_track()
        finally:
            self.strategy.clean_up()
        return self.bare_model

    @measure_gpu_utilization
    def train(self) -> None:
        bar = Progress(
            "epoch",
            MofNCompleteColumn(),
            BarColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            disable=not (self.progress_bar and self.strategy.is_main_worker),
            refresh_per_second=2,
        )
        with bar:
            task = bar.add_task("", total=self.epochs, completed=self.current_epoch)
            while self.current_epoch < self.epochs:
                with phase("epoch"):
                    metrics = self._run_epoch()
                shown = " ".join(f"{name} {value:.3g}" for name, value in metrics.items() if name.endswith("loss"))
                bar.update(task, advance=1, description=shown)

    # Hooks

    def create_dataloaders(self, train_dataset: Any, validation_dataset: Any) -> None:
        config, strategy = self.config, self.strategy
        options = {
            "batch_size": config.batch_size,
            "num_workers": config.num_workers_dataloader,
            "persistent_workers": config.num_workers_dataloader > 0,
            "pin_memory": self.device.type == "cuda",
        }
        self.train_dataloader: Any = None
        self.validation_dataloader: Any = None
        if train_dataset is not None:
            is_stream = isinstance(train_dataset, IterableDataset)
            if not is_stream and not len(train_dataset):
                raise ConfigError("train_dataset is empty")
            sampler = (
                None if is_stream else strategy.training_sampler(train_dataset, config.shuffle_train, self.random_seed)
            )
            self.train_dataloader = DataLoader(train_dataset, sampler=sampler, **options)  # type: ignore[arg-type]
        if validation_dataset is not None:
            share = None  # Not padded to equal lengths, so each example counts once.
            if not isinstance(validation_dataset, IterableDataset):
                share = range(strategy.global_rank(), len(validation_dataset), strategy.global_world_size())
            self.validation_dataloader = DataLoader(validation_dataset, sampler=share, **options)  # type: ignore[arg-type]

    def create_model_loss_optimizer(self) -> None:
        if self.model is None:
            return
        self.model = self.strategy.distribute(self.bare_model)
        self.loss = getattr(nn, LOSSES[self.config.loss])()
        self.optimizer = getattr(torch.optim, OPTIMIZERS[self.config.optimizer])(
            self.model.parameters(), lr=self.config.optim_lr, weight_decay=self.config.optim_weight_decay
        )

    def train_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        """Returns the batch's mean loss."""
        inputs, targets = (part.to(self.device, non_blocking=True) for part in batch)
        self.optimizer.zero_grad()
        loss: torch.Tensor = self.loss(self.model(inputs), targets)
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        return loss.detach()

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        """Returns the batch's mean metrics, "loss" among them."""
        inputs, targets = (part.to(self.device, non_blocking=True) for part in batch)
        outputs = self.bare_model(inputs)
        metrics = {"loss": self.loss(outputs, targets)}
        if outputs.ndim == 2 and targets.ndim == 1 and not targets.is_floating_point():
            metrics["accuracy"] = (outputs.argmax(dim=1) == targets).float().mean()
        return metrics

    def on_epoch_end(self, metrics: dict[str, float]) -> None:
        """Called on every rank, after validation and before the checkpoint."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {
            "model": self.bare_model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "epochs_done": self.current_epoch,
            "steps_done": self.train_glob_step,
            "best_validation_loss": self.best_validation_loss,
            "job_id": self.monitored_job.job_id if self.monitored_job else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.bare_model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.current_epoch, self.train_glob_step = state["epochs_done"], state["steps_done"]
        self.best_validation_loss = state["best_validation_loss"]

    # The loop

    @property
    def bare_model(self) -> Any:
        return self.model.module if isinstance(self.model, nn.parallel.DistributedDataParallel) else self.model

    def log(
        self, item: Any, identifier: str, kind: str = "metric", step: int | None = None, batch_idx: int | None = None
    ) -> None:
        if self.logger is not None:
            self.logger.log(item, identifier, kind=kind, step=step, batch_idx=batch_idx)

    def train_epoch(self) -> float:
        """Returns the mean loss over all ranks."""
        if self.train_dataloader is None or self.model is None:
            raise ConfigError("TorchTrainer.train needs a model and a train_dataset")
        self.model.train()
        if hasattr(sampler := self.train_dataloader.sampler, "set_epoch"):
            sampler.set_epoch(self.current_epoch)
        loss_sum: Any = 0.0  # It stays on the GPU: reading it back at each step would stall the queue.
        samples = 0
        for batch_idx, batch in enumerate(_marked(self.train_dataloader)):
            loss, size = self.train_step(batch, batch_idx), _batch_size(batch)
            loss_sum, samples = loss_sum + loss * size, samples + size
            self.log(loss, "train_batch_loss", step=self.train_glob_step, batch_idx=batch_idx)
            self.train_glob_step += 1
            step(samples=size)
        loss_sum, all_samples = self.strategy.sum_over_ranks([float(loss_sum), samples])
        return float(loss_sum / max(all_samples, 1))

    def validation_epoch(self) -> dict[str, float]:
        self.model.eval()
        sums: dict[str, Any] = {}
        samples = 0
        with torch.no_grad():
            for batch_idx, batch in enumerate(_marked(self.validation_dataloader)):
                samples += (size := _batch_size(batch))
                for name, value in self.validation_step(batch, batch_idx).items():
                    sums[name] = sums.get(name, 0.0) + value * size
        names = self.strategy.broadcast_obj(sorted(sums))  # A rank's share may be empty.
        *totals, all_samples = self.strategy.sum_over_ranks([*(float(sums.get(name, 0)) for name in names), samples])
        return {f"validation_{name}": value / all_samples for name, value in zip(names, totals, strict=True)}

    def save_checkpoint(self, name: str) -> None:
        if self.checkpoints_location is not None and self.strategy.is_main_worker:
            with phase("checkpoint"):
                checkpoints.write(self.state(), self.checkpoints_location / name)

    def _run_epoch(self) -> dict[str, float]:
        began_at = time.monotonic()
        torch.manual_seed(hash((self.random_seed, self.current_epoch, self.strategy.global_rank())))  # for resuming
        with phase("train"):
            metrics = {"train_loss": self.train_epoch()}
        if self.validation_dataloader is not None:
            with phase("validation"):
                metrics.update(self.validation_epoch())
        if self.strategy.is_main_worker:
            metrics["epoch_time_s"] = time.monotonic() - began_at
        for name, value in metrics.items():
            self.log(value, name, step=self.current_epoch)
        self.on_epoch_end(metrics)
        self.current_epoch += 1
        if metrics.get("validation_loss", math.inf) < self.best_validation_loss:
            self.best_validation_loss = metrics["validation_loss"]
            self.save_checkpoint(checkpoints.BEST)
        if self.current_epoch % self.checkpoint_every == 0 or self.current_epoch == self.epochs:
            self.save_checkpoint(checkpoints.LAST)
        return metrics

    def _checkpoint_to_resume(self, from_checkpoint: str | Path | None, resume: bool) -> dict[str, Any] | None:
        if resume and self.checkpoints_location is None:
            raise ConfigError("resume needs a checkpoints_location")
        if resume and self.checkpoints_location and (self.checkpoints_location / checkpoints.LAST).exists():
            return checkpoints.read(self.checkpoints_location)
        return checkpoints.read(str(from_checkpoint)) if from_checkpoint else None

    def _train_and_track(self) -> None:
        strategy = self.strategy
        ranks = {"global_rank": strategy.global_rank(), "local_rank": strategy.local_rank()}
        rank = replace(discover_rank(), world_size=strategy.global_world_size(), **ranks)  # type: ignore[arg-type]
        resumed_job_id = self._resumed.get("job_id") if self._resumed else None
        # Those of a subclass's own decorator count too, or its samples and our log would go to two places.
        settings = Settings.resolve({**getattr(self.train, "monitor_settings", {}), **self.monitor_settings})
        tracking = self._tracking = Tracking(self.logger, settings, rank, strategy.name, self.run_name, resumed_job_id)
        self.gpu_monitor = None
        try:
            with tracking.opened():
                if self.logger is not None:
                    place = {
                        "strategy": strategy.name,
                        "global_rank": rank.global_rank,
                        "global_world_size": rank.world_size,
                    }
                    self.logger.save_hyperparameters({**self.config.as_params(), "epochs": self.epochs, **place})
                self.train()
        finally:
            tracking.finalize(self.gpu_monitor)


def _marked(batches: Iterable[Any]) -> Iterator[Any]:
    loading = phase("data loading")
    with loading:
        iterator = iter(batches)
        batch = next(iterator, _EXHAUSTED)
    while batch is not _EXHAUSTED:
        yield batch
        with loading:
            batch = next(iterator, _EXHAUSTED)


def _batch_size(batch: Any) -> int:
    while isinstance(batch, Mapping | list | tuple):
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if getattr(batch, "ndim", 0) else 1
