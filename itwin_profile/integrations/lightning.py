"""`GPUMonitorCallback` for the `Trainer` of `lightning` or `pytorch_lightning`."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from itwin_profile.errors import import_extra
from itwin_profile.integrations.batches import count_samples, count_tokens
from itwin_profile.integrations.lightning_loggers import LightningRelay, find_trackers, kind_of, own_tracking_uri
from itwin_profile.integrations.watch import Watch, harmless, spelling_out_settings
from itwin_profile.monitor import GPUMonitor
from itwin_profile.phases import step
from itwin_profile.ranks import Rank, discover_rank

__all__ = ["GPUMonitorCallback"]


def _callback_classes() -> list[type]:
    """Each package accepts only subclasses of its own `Callback`."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(Exception):  # The one that the user does not use may be missing, or broken.
            found.append(import_module(package).Callback)
    return list(dict.fromkeys(found)) or [import_extra("lightning.pytorch", "lightning").Callback]


if TYPE_CHECKING:
    EitherCallback = object
else:

    class EitherCallback(*_callback_classes()):
        """A callback of both packages."""


class GPUMonitorCallback(EitherCallback):
    """Measures every rank's GPU during fit, validate, test and predict, and logs to the trainer's loggers.

    `logger` is one of ours, to log to as well. `settings` are those of `GPUMonitor`.
    """

    @spelling_out_settings
    def __init__(self, logger: Any = None, **settings: Any) -> None:
        self._watch = Watch(logger, settings)
        self._relay = LightningRelay()

    @property
    def monitor(self) -> GPUMonitor | None:
        """That of the current or the last call in this process."""
        return self._watch.monitor

    @harmless
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        is_spread = trainer.world_size > 1 and (trainer.num_nodes > 1 or discover_rank().multi_node)
        self._watch.start(
            Rank(trainer.global_rank, trainer.local_rank, trainer.world_size, is_spread),
            type(trainer.strategy).__name__.removesuffix("Strategy").lower(),
            lambda: find_trackers(trainer.loggers),
            own_tracking_uri(trainer.loggers),
            [self._relay] if None in map(kind_of, trainer.loggers) else [],
        )

    @harmless
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._watch.stop()
        self._relay.pass_on(trainer)

    @harmless
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._watch.stop(failed=True)
        self._relay.pass_on(trainer)

    @harmless
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch.enter("epoch")

    @harmless
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._watch.enter("epoch")  # An epoch that is resumed in its middle has no start.

    @harmless
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step(count_samples(batch), count_tokens(batch))
        self._relay.pass_on(trainer)

    @harmless
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._watch.leave("epoch")

    @harmless
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch.enter("sanity check" if trainer.sanity_checking else "validation")

    @harmless
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._watch.leave("sanity check" if trainer.sanity_checking else "validation")

    @harmless
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch.enter("test")

    @harmless
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._watch.leave("test")

    @harmless
    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._watch.enter("predict")

    @harmless
    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._watch.leave("predict")
