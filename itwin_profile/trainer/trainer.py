"""`TorchTrainer`: supervised training, with a method to override for each part of it."""

import inspect
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from itwin_profile.backends.registry import check_backend
from itwin_profile.common.log import warn
from itwin_profile.common.paths import checked_path
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.collection import LoggersCollection
from itwin_profile.loggers.mlflow.target import other_loggers
from itwin_profile.monitor import GPUMonitor
from itwin_profile.monitor.batches import count_batch
from itwin_profile.monitor.decorator import measure_gpu_utilization
from itwin_profile.monitor.phases import note_trainer_keys, phase, step
from itwin_profile.settings import Settings
from itwin_profile.trainer import itwinai_keys
from itwin_profile.trainer.checkpointer import Checkpointer
from itwin_profile.trainer.checkpoints import BEST, LAST
from itwin_profile.trainer.config import KEYS, TrainingConfig
from itwin_profile.trainer.forward import Forward, run_model, to_device
from itwin_profile.trainer.hyperparameters import HyperparameterLog
from itwin_profile.trainer.loaders import TEST, TRAIN, VALIDATION, Batch, make_loader, one_pass, spare_batches
from itwin_profile.trainer.metrics import Means, MetricSet, as_metrics, parse_metrics
from itwin_profile.trainer.parts import LOSSES, make_function, make_optimizer, make_scheduler
from itwin_profile.trainer.progress import BatchLossLog, epoch_bar
from itwin_profile.trainer.schedule import count_turns, step_scheduler, turns_done
from itwin_profile.trainer.seeds import derived_seed, seed_process
from itwin_profile.trainer.state import load_part, saved_states, stateful_parts
from itwin_profile.trainer.strategies import SingleProcessStrategy, make_strategy, uncompiled, unwrapped, without_ddp
from itwin_profile.trainer.tracking import Tracking
from itwin_profile.trainer.updates import WeightUpdater
from itwin_profile.trainer.values import optional_count, switch, whole_number

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class _OpenEpoch:
    """An epoch that has begun."""

    number: int
    is_users: bool  # True if a loop of the user's own has called `train_epoch` for it
    scheduler_turns: int | None
    metrics: dict[str, float] = field(default_factory=dict)


class TorchTrainer:
    """A supervised trainer: call `execute`. `settings` are the monitor's; docs/trainer.md has the rest."""

    optimizer: Any = None
    lr_scheduler: Any = None
    train_dataloader: Any = None
    validation_dataloader: Any = None
    test_dataloader: Any = None

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        epochs: int = 1,
        model: nn.Module | None = None,
        strategy: str | SingleProcessStrategy | None = "ddp",
        logger: Any = None,
        measure_gpu_data: bool = False,
        run_name: str | None = None,
        checkpoints_location: str | Path | None = None,
        checkpoint_every: int | None = 1,
        from_checkpoint: str | Path | None = None,
        resume: bool = False,
        random_seed: int = 0,
        progress_bar: bool = True,
        metrics: Any = None,
        test_every: int | None = None,
        early_stopping_patience: int | None = None,
        **settings: Any,
    ) -> None:
        self.monitor_settings = {name: value for name, value in settings.items() if name not in itwinai_keys.ARGUMENTS}
        check_backend(Settings.resolve(self.monitor_settings))
        other_loggers(logger, Rank())  # Refuses what is no logger.
        if not isinstance(model, nn.Module | None):
            raise ConfigError(f"model must be a torch.nn.Module, not {model!r}")
        is_stock = type(self) is TorchTrainer
        self.config = TrainingConfig({} if config is None else config, allow_extra=not is_stock)
        self.epochs = whole_number("epochs", epochs, 1)
        self.model: Any = model
        self.strategy = make_strategy(strategy)
        self.logger = LoggersCollection(logger) if isinstance(logger, list) else logger
        self.measure_gpu_data = switch("measure_gpu_data", measure_gpu_data)
        self.run_name = None if run_name is None else str(run_name)
        self.checkpoints_location = _optional_path("checkpoints_location", checkpoints_location)
        self.checkpoint_every = optional_count("checkpoint_every", checkpoint_every)
        self.random_seed = whole_number("random_seed", random_seed, 0)
        self.progress_bar = switch("progress_bar", progress_bar)
        self.test_every = optional_count("test_every", test_every)
        self.early_stopping_patience = optional_count("early_stopping_patience", early_stopping_patience)
        self._metrics = MetricSet(parse_metrics(metrics), self.strategy)
        self._from_checkpoint = _optional_path("from_checkpoint", from_checkpoint)
        self._resumes = switch("resume", resume)
        if self._resumes and self.checkpoints_location is None:
            raise ConfigError("resume needs a checkpoints_location")
        self._itwinai_arguments = [name for name in itwinai_keys.ARGUMENTS if settings.get(name) is not None]

        self.current_epoch = 0
        self.train_glob_step = 0  # counts batches
        self.updates_done = 0
        self.best_validation_loss = math.inf
        self.gpu_monitor: GPUMonitor | None = None  # set by the decorator
        self._epochs_since_best = 0
        self._tracking: Tracking | None = None
        self._checkpointer = Checkpointer(self)
        self._hyperparameters = HyperparameterLog(None, None, 0, tells=False)
        self._epoch: _OpenEpoch | None = None
        self._batch: Batch | None = None  # the one that `train_epoch` has given to `train_step`
        self._is_saved = self._is_tested = self._has_asked_to_stop = False

    @property
    def device(self) -> torch.device:
        return self.strategy.device()

    @property
    def bare_model(self) -> Any:
        return unwrapped(self.model)

    @cached_property
    def loss(self) -> Any:
        """Made when it is first used, since a model may return its own."""
        loss = make_function("loss", self.config.loss, LOSSES)
        return loss.to(self.device) if isinstance(loss, nn.Module) else loss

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

    def execute(self, train_dataset: Any = None, validation_dataset: Any = None, test_dataset: Any = None) -> Any:
        """Set up, `train`, test, and finish the job's runs. Returns the trained model."""
        seed_process(self.random_seed)
        if self.strategy.global_world_size() > 1 and self.config.dist_backend:
            self.strategy.init(self.config.dist_backend)
        else:
            self.strategy.init()
        try:
            self._set_up(train_dataset, validation_dataset, test_dataset)
            self._checkpointer = Checkpointer(self)
            self._checkpointer.start(self._resumes, self._from_checkpoint)
            self._train_and_track(has_test_set=test_dataset is not None)
            return self.strategy.collect(self.model)
        finally:
            self.strategy.clean_up()

    @measure_gpu_utilization
    def train(self) -> None:
        is_shown = self.progress_bar and self.strategy.is_main_worker
        with epoch_bar(self.current_epoch, self.epochs, is_shown) as advance:
            while self.current_epoch < self.epochs and not self.should_stop():
                with phase("epoch"):
                    metrics = self._run_epoch()
                advance(metrics)
        if not self._is_saved:  # Now, since a subclass's `train` may change the model afterwards.
            self.save_checkpoint(LAST)
            self._is_saved = True
        if self.current_epoch < self.epochs:
            self._tell(f"stopped after {self.current_epoch} epochs, since the validation loss no longer falls")

    # Methods to override

    def create_dataloaders(self, train_dataset: Any, validation_dataset: Any, test_dataset: Any = None) -> None:
        self.train_dataloader = self._make_loader(TRAIN, train_dataset)
        self.validation_dataloader = self._make_loader(VALIDATION, validation_dataset)
        self.test_dataloader = self._make_loader(TEST, test_dataset)

    def create_model_loss_optimizer(self) -> None:
        if self.model is None:
            return
        self.model = self.strategy.distribute(without_ddp(self.model))
        self.optimizer = make_optimizer(self.config, self.model.parameters())
        if mode := self.config.compile:
            self.model = torch.compile(self.model, mode=None if mode is True else mode)

    def train_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        """Returns the batch's mean loss."""
        place, updater = self._batch or Batch(batch, batch_idx, samples=0), self._updater
        # Compiling the model again, for one short batch an epoch, would cost more than it gains.
        is_short = 0 < place.samples < (getattr(self.train_dataloader, "batch_size", None) or 0)
        model = uncompiled(self.model) if is_short else self.model
        updater.begin(self.optimizer)
        with nullcontext() if updater.ends_step(place) else self.strategy.without_sync(model):
            loss = self._forward(model, batch).loss
            updater.backward(loss, place, self.train_dataloader)
        updater.end(self.optimizer, place)
        return loss.detach()

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        """Returns the batch's mean metrics, "loss" among them."""
        loss, outputs, targets = self._forward(self.bare_model, batch)
        metrics = {"loss": loss}
        has_scores = torch.is_tensor(outputs) and outputs.ndim == 2
        if has_scores and torch.is_tensor(targets) and targets.ndim == 1 and not targets.is_floating_point():
            metrics["accuracy"] = (outputs.argmax(dim=1) == targets).float().mean()
        return metrics

    def test_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        return self.validation_step(batch, batch_idx)

    def on_epoch_end(self, metrics: dict[str, float]) -> None:
        """Called on every rank, after validation and before the scheduler's step and the checkpoint."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        parts = {name: part.state_dict() for name, part in stateful_parts(self).items()}
        return {
            "model": parts.pop("model", None),
            "optimizer": parts.pop("optimizer", None),
            "parts": parts,
            "epochs_done": self.current_epoch,
            "steps_done": self.train_glob_step,
            "updates_done": self.updates_done,
            "best_validation_loss": self.best_validation_loss,
            "epochs_since_best": self._epochs_since_best,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for name, saved in saved_states(state).items():
            load_part(name, getattr(self, name, None), saved)
        self.current_epoch, self.train_glob_step = state["epochs_done"], state["steps_done"]
        self.updates_done = state.get("updates_done", self.train_glob_step)
        self.best_validation_loss = state["best_validation_loss"]
        self._epochs_since_best = state.get("epochs_since_best", 0)

    def train_epoch(self) -> float:
        """Returns the mean loss over all ranks."""
        if self.train_dataloader is None or self.model is None:
            raise ConfigError("TorchTrainer.train needs a model and a train_dataset")
        if self._epoch is None or self._epoch.is_users:
            self._begin_users_epoch()
        self.model.train()
        self._metrics.begin_pass()
        means, samples, tokens = Means(), 0, 0
        accumulates = self.config.peek("gradient_accumulation_steps") > 1
        with BatchLossLog(self.log, self.device) as batch_losses:
            for batch in one_pass(self.train_dataloader, self.current_epoch, looks_ahead=accumulates):
                self._batch = batch
                loss = self.train_step(batch.data, batch.number)
                means.add("loss", loss, batch.samples)
                batch_losses.add(loss, self.train_glob_step, batch.number)
                self.train_glob_step += 1
                samples, tokens = samples + batch.samples, tokens + count_batch(batch.data, batch.samples).tokens
                if not ("_updater" in vars(self) and self._updater.waiting_batches):
                    self.updates_done += 1
                    step(samples=samples, tokens=tokens)
                    step_scheduler(self.lr_scheduler, self.config, "step")
                    samples = tokens = 0
                if not batch.number:
                    self._log_hyperparameters()
        self._batch = None
        return self._figures_of(TRAIN, means).get("train_loss", 0.0)

    def validation_epoch(self) -> dict[str, float]:
        return self._evaluate(VALIDATION, self.validation_dataloader, self.validation_step)

    def test_epoch(self) -> dict[str, float]:
        return self._evaluate(TEST, self.test_dataloader, self.test_step)

    # For a subclass's own steps and loops

    def log(
        self, item: Any, identifier: str, kind: str = "metric", step: int | None = None, batch_idx: int | None = None
    ) -> None:
        if self.logger is not None:
            self.logger.log(item, identifier, kind=kind, step=step, batch_idx=batch_idx)

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass in `config.precision`."""
        dtype = _AUTOCAST_TYPES.get(self.config.precision)
        return nullcontext() if dtype is None else torch.autocast(self._step_device.type, dtype)

    def update_metrics(self, predictions: Any, targets: Any) -> None:
        self._metrics.update(predictions, targets)

    def should_stop(self) -> bool:
        """Whether the validation loss has not fallen for `early_stopping_patience` epochs."""
        self._has_asked_to_stop = True
        return self._count_epochs_since_best() >= (self.early_stopping_patience or math.inf)

    def save_checkpoint(self, name: str) -> None:
        """Under FSDP, every rank must call it."""
        self._checkpointer.save(name, self._hyperparameters.params)

    # The job

    def _set_up(self, train_dataset: Any, validation_dataset: Any, test_dataset: Any) -> None:
        if "test_dataset" in inspect.signature(self.create_dataloaders).parameters:
            self.create_dataloaders(train_dataset, validation_dataset, test_dataset=test_dataset)
        else:
            self.create_dataloaders(train_dataset, validation_dataset)
        if self.test_dataloader is None:
            self.test_dataloader = self._make_loader(TEST, test_dataset)
        self.create_model_loss_optimizer()
        # Only now, since a subclass may have replaced the optimiser, or served that key itself.
        is_open = self.lr_scheduler is None and not self.config.is_read("lr_scheduler")
        if is_open and self.optimizer is not None and self.config.lr_scheduler is not None:
            turns = partial(count_turns, self.config, self.epochs, self.train_dataloader)
            self.lr_scheduler = make_scheduler(self.config, self.optimizer, turns)
        if self.config.peek("precision") == "tf32" and self.config.precision:  # Reading it marks it as served.
            torch.set_float32_matmul_precision("high")
        is_fp16 = self.config.peek("precision") == "fp16"
        self._grad_scaler = torch.amp.GradScaler(self.device.type) if is_fp16 else None

        self.config.refuse_misspellings()
        if self.early_stopping_patience and self.validation_dataloader is None:
            raise ConfigError("early_stopping_patience needs a validation_dataset")
        if self.test_every and self.test_dataloader is None:
            raise ConfigError("test_every needs a test_dataset")
        if self.checkpoints_location is None and self.checkpoint_every not in (1, None):
            self._tell("checkpoint_every will have no effect, since there is no checkpoints_location")
        if self.strategy.is_main_worker:
            of_horovod = [name for name in self.config.unread_keys() if name in itwinai_keys.CONFIG_KEYS]
            itwinai_keys.warn_of([*self._itwinai_arguments, *of_horovod])

    def _make_loader(self, stage: str, dataset: Any) -> Any:
        return make_loader(stage, dataset, self.config, self.strategy, self.random_seed)

    def _train_and_track(self, has_test_set: bool) -> None:
        strategy, resumed = self.strategy, self._checkpointer.resumed
        ranks = {"global_rank": strategy.global_rank(), "local_rank": strategy.local_rank()}
        rank = replace(discover_rank(), world_size=strategy.global_world_size(), **ranks)  # type: ignore[arg-type]
        # Those of a subclass's own decorator count too, or its samples and our log would go to two places.
        settings = Settings.resolve({**getattr(self.train, "monitor_settings", {}), **self.monitor_settings})
        tracking = Tracking(self.logger, settings, rank, strategy.name, self.run_name, resumed.get("job_id"))
        self._tracking, self.gpu_monitor = tracking, None
        self._hyperparameters = HyperparameterLog(
            self.logger, resumed.get("params"), self.current_epoch, strategy.is_main_worker
        )
        try:
            with tracking.opened():
                try:
                    self._log_hyperparameters()
                    self._train_to_the_end(has_test_set)
                finally:
                    self._log_hyperparameters()
                self._hyperparameters.name_unread(self._unread_keys(), is_final=True)
        finally:
            tracking.finalize(self.gpu_monitor)

    @measure_gpu_utilization
    def _train_to_the_end(self, has_test_set: bool) -> None:
        """Measured here, since a subclass's `train` may lack the decorator. One inside this starts nothing more."""
        self._is_saved = self.current_epoch >= self.epochs
        if self._is_saved:
            self._tell(f"this job has done its {self.current_epoch} epochs; raise `epochs` to go on")
        self.train()
        if self._epoch is None or "train_loss" in self._epoch.metrics:  # Else the weights are of a broken epoch.
            self._end_epoch()
            if not self._is_saved and stateful_parts(self):
                self.save_checkpoint(LAST)
        if has_test_set and not self._is_tested:
            self._test(max(self.current_epoch - 1, 0))

    # Epochs

    def _run_epoch(self) -> dict[str, float]:
        began_at = time.monotonic()
        epoch = self._begin_epoch(is_users=False)
        with phase("train"):
            train_loss = self.train_epoch()
        metrics = epoch.metrics
        metrics["train_loss"] = train_loss
        if self.validation_dataloader is not None:
            with phase("validation"):
                metrics.update(self.validation_epoch())
        if self.strategy.is_main_worker:
            metrics["epoch_time_s"] = time.monotonic() - began_at
        if epoch.scheduler_turns is not None:
            metrics["learning_rate"] = float(self.lr_scheduler.optimizer.param_groups[0]["lr"])
        for name, value in metrics.items():
            self.log(value, name, step=self.current_epoch)
        self.on_epoch_end(metrics)
        self._end_epoch()
        return metrics

    def _begin_epoch(self, is_users: bool) -> _OpenEpoch:
        seed_process(derived_seed(self.random_seed, self.current_epoch, self.strategy.global_rank()))
        self._epoch = _OpenEpoch(self.current_epoch, is_users, turns_done(self.lr_scheduler))
        self._is_saved = self._is_tested = False
        return self._epoch

    def _begin_users_epoch(self) -> None:
        number = self.current_epoch
        self._end_epoch()
        if number < self.current_epoch == self.epochs:
            self._tell(f"train_epoch is called again after {self.epochs} epochs, which is all that `epochs` asks for")
        self._begin_epoch(is_users=True)

    def _end_epoch(self) -> None:
        """It steps the scheduler and counts the epoch, unless the user's own code has."""
        if (epoch := self._epoch) is None:
            return
        self._epochs_since_best, self._epoch = self._count_epochs_since_best(), None
        if turns_done(self.lr_scheduler) == epoch.scheduler_turns:
            loss = epoch.metrics.get("validation_loss", epoch.metrics.get("train_loss"))
            step_scheduler(self.lr_scheduler, self.config, "epoch", loss)
        if self.current_epoch == epoch.number:
            self.current_epoch += 1
        self._log_hyperparameters()
        if epoch.metrics.get("validation_loss", math.inf) < self.best_validation_loss:
            self.best_validation_loss = epoch.metrics["validation_loss"]
            self.save_checkpoint(BEST)
        self._hyperparameters.name_unread(self._unread_keys(), is_final=False)
        if self.checkpoint_every and (epoch.number + 1) % self.checkpoint_every == 0:
            self.save_checkpoint(LAST)
            self._is_saved = True
        if self.test_every and (epoch.number + 1) % self.test_every == 0:
            self._test(epoch.number)

    def _count_epochs_since_best(self) -> int:
        if self._epoch is None or "validation_loss" not in self._epoch.metrics:
            return self._epochs_since_best
        is_best = self._epoch.metrics["validation_loss"] < self.best_validation_loss
        return 0 if is_best else self._epochs_since_best + 1

    def _test(self, epoch: int) -> None:
        with phase("test"):
            for name, value in self.test_epoch().items():
                self.log(value, name, step=epoch)
        self._is_tested = True

    def _evaluate(self, stage: str, loader: Any, evaluate_batch: Callable[[Any, int], Any]) -> dict[str, float]:
        self.model.eval()
        self._metrics.begin_pass()
        self.strategy.share_buffers(self.bare_model)
        means = Means()
        with torch.no_grad():
            for batch in one_pass(loader, self.current_epoch):
                for name, value in as_metrics(evaluate_batch(batch.data, batch.number), stage).items():
                    means.add(name, value, batch.samples)
            for spare in spare_batches(loader, self.train_dataloader, self.strategy):
                with self._metrics.paused():
                    evaluate_batch(spare, 0)
        return self._figures_of(stage, means)

    def _figures_of(self, stage: str, means: Means) -> dict[str, float]:
        figures = {**means.over_ranks(self.strategy), **self._metrics.compute()}
        figures = {f"{stage}_{name}": value for name, value in figures.items()}
        if self._epoch is not None:
            self._epoch.metrics.update(figures)
        return figures

    # Steps

    @cached_property
    def _updater(self) -> WeightUpdater:
        """Made when it is first used, since a subclass's `train_step` may leave its keys unread."""
        return WeightUpdater(self.config, getattr(self, "_grad_scaler", None))

    @cached_property
    def _step_device(self) -> torch.device:
        """Asking torch for it in each step would be slow."""
        return self.device

    def _forward(self, model: Any, batch: Any) -> Forward:
        batch = to_device(batch, self._step_device)
        with self.autocast():
            result = run_model(model, self.bare_model, batch, lambda: self.loss, self._is_loss_chosen)
        self.update_metrics(result.predictions, result.targets)
        return result

    @cached_property
    def _is_loss_chosen(self) -> bool:
        return self.config.is_given("loss") or "loss" in vars(self)

    # What took effect

    def _log_hyperparameters(self) -> None:
        own = {
            "epochs": self.epochs,
            "random_seed": self.random_seed,
            "strategy": self.strategy.name,
            "global_rank": self.strategy.global_rank(),
            "global_world_size": self.strategy.global_world_size(),
        }
        optional = {
            "from_checkpoint": self._from_checkpoint,
            "early_stopping_patience": self.early_stopping_patience if self._has_asked_to_stop else None,
        }
        params = self.config.as_params()
        self._hyperparameters.add({**params, **own, **{name: value for name, value in optional.items() if value}})
        keys = [f"config.{name}" for name in params if name in KEYS]
        note_trainer_keys([*keys, *["checkpoint_every"] * (self.checkpoints_location is not None)])

    def _unread_keys(self) -> list[str]:
        keys = [f"config.{name}" for name in self.config.unread_keys() if name not in itwinai_keys.CONFIG_KEYS]
        if self._metrics.is_unread:
            keys.append("metrics")
        if self.config.peek("lr_scheduler") is not None and turns_done(self.lr_scheduler) == 0:
            keys.append("config.lr_scheduler")
        has_validation_loss = self.best_validation_loss < math.inf or self._epochs_since_best > 0
        if self.early_stopping_patience and not (self._has_asked_to_stop and has_validation_loss):
            keys.append("early_stopping_patience")
        return keys

    def _tell(self, message: str) -> None:
        if self.strategy.is_main_worker:
            warn(message)


def _optional_path(name: str, value: str | Path | None) -> Path | None:
    return Path(checked_path(name, value)) if value else None
