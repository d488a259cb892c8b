"""When a trainer starts from a checkpoint, and what it adds to its state in one."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.errors import ConfigError
from itwin_profile.monitor.phases import phase
from itwin_profile.trainer import checkpoints, sharding
from itwin_profile.trainer.checkpoints import LAST, CheckpointFolder
from itwin_profile.trainer.loaders import count_batches
from itwin_profile.trainer.schedule import count_turns
from itwin_profile.trainer.state import FreshParts

if TYPE_CHECKING:
    from itwin_profile.trainer.trainer import TorchTrainer


class Checkpointer:
    """For a trainer that is set up. It uses that trainer's `state` and `load_state`."""

    def __init__(self, trainer: "TorchTrainer") -> None:
        self._trainer, self._location = trainer, trainer.checkpoints_location
        self._fresh = FreshParts(trainer)
        self._folder: CheckpointFolder | None = None
        self.resumed: dict[str, Any] = {}  # the `job_id` and `params` of the job that goes on

    def start(self, resumes: bool, from_checkpoint: Path | None) -> None:
        """A job that can be resumed is, so a fine-tune may be requeued with the same file."""
        trainer, location = self._trainer, self._location
        if resumes and location is not None and (location / LAST).exists():
            self._resume(checkpoints.read("resume", location))
        elif from_checkpoint is not None:
            trainer.load_state(self._fresh.only_weights(checkpoints.read("from_checkpoint", from_checkpoint), trainer))
            self._fresh.restore()
        if resumes:
            (all_epochs,) = trainer.strategy.sum_over_ranks([trainer.current_epoch])
            if all_epochs != trainer.current_epoch * trainer.strategy.global_world_size():
                raise ConfigError(f"the ranks see different checkpoints in {location}; put it on a disk that all share")
        if location is not None and trainer.strategy.is_main_worker:
            self._folder = CheckpointFolder(location, is_resumed=bool(self.resumed))

    def save(self, name: str, params: dict[str, str]) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        if self._location is None or not (strategy.is_main_worker or strategy.is_sharded):
            return
        with phase("checkpoint"):
            state = sharding.gathered(trainer.state(), is_kept=strategy.is_main_worker)
            if strategy.is_main_worker:
                job_id = trainer.monitored_job.job_id if trainer.monitored_job else None
                self._folder = self._folder or CheckpointFolder(self._location, is_resumed=False)
                self._folder.write({"job_id": job_id, "params": params, "options": self._fresh.options, **state}, name)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.load_state(self._fresh.fitting(checkpoint))
        turns = trainer.current_epoch
        if trainer.lr_scheduler is not None and trainer.config.lr_scheduler_interval == "step":
            # By the present batch size, since the schedule's length is.
            is_sized = count_batches(trainer.train_dataloader) is not None
            turns = count_turns(trainer.config, turns, trainer.train_dataloader) if is_sized else trainer.updates_done
        self._fresh.apply_changes(checkpoint, turns)
        self.resumed = {name: checkpoint.get(name) for name in ("job_id", "params")}
