"""When the learning rate's scheduler is stepped: after each epoch, or after each update of the weights."""

import math
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from itwin_profile.errors import ConfigError
from itwin_profile.trainer.config import TrainingConfig
from itwin_profile.trainer.loaders import count_batches

SCHEDULER_TYPES = (LRScheduler, ReduceLROnPlateau)


def count_turns(config: TrainingConfig, epochs: int, loader: Any) -> int:
    if config.lr_scheduler_interval == "epoch":
        return epochs
    if (batches := count_batches(loader)) is None:
        raise ConfigError("lr_scheduler needs the number of steps, and train_dataset has no length")
    return epochs * math.ceil(batches / int(config.peek("gradient_accumulation_steps")))


def turns_done(scheduler: Any) -> int | None:
    """None for what is no scheduler of torch's."""
    return scheduler.last_epoch if isinstance(scheduler, SCHEDULER_TYPES) else None


def step_scheduler(scheduler: Any, config: TrainingConfig, interval: str, loss: float | None = None) -> None:
    """At the end of an `interval`, if that is the scheduler's."""
    if not isinstance(scheduler, SCHEDULER_TYPES) or config.lr_scheduler_interval != interval:
        return
    if not isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step()
    elif loss is None:
        raise ConfigError("a scheduler that follows the loss needs lr_scheduler_interval: epoch")
    else:
        scheduler.step(loss)
