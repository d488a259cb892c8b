"""`GPUMonitorCallback` for the `Trainer` of `lightning` or `pytorch_lightning`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import Rank, discover_rank
from itwin_profile.errors import import_extra
from itwin_profile.integrations.callback_session import CallbackSession, never_raises, with_settings_signature
from itwin_profile.integrations.lightning_loggers import LightningBuffer, find_trackers, kind_of, own_tracking_uri
from itwin_profile.monitor import GPUMonitor
from itwin_profile.monitor.fetches import training_batch_counts
from itwin_profile.monitor.phases import note_precision, step
from itwin_profile.monitor.precision import precision_name

__all__ = ["GPUMonitorCallback"]


def _callback_classes() -> list[type]:
    """Each package accepts only subclasses of its own `Callback`."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress_and_log(
            f"cannot import {package}"
        ):  # The one that the user does not use may be missing, or broken.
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

    @with_settings_signature
    def __init__(self, logger: Any = None, **settings: Any) -> None:
        self._session = CallbackSession(logger, settings)
        self._buffer = LightningBuffer()
        self._samples = self._tokens = self._updates = 0

    @property
    def monitor(self) -> GPUMonitor | None:
        """That of the current or the last call in this process."""
        return self._session.monitor

    @never_raises
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        is_spread = trainer.world_size > 1 and (trainer.num_nodes > 1 or discover_rank().multi_node)
        rank = Rank(trainer.global_rank, trainer.local_rank, trainer.world_size, is_spread)
        self._session.start(
            rank,
            type(trainer.strategy).__name__.removesuffix("Strategy").lower(),
            lambda: find_trackers(trainer.loggers, rank),
            own_tracking_uri(trainer.loggers),
            [self._buffer] if None in map(kind_of, trainer.loggers) else [],
        )
        note_precision(precision_name(str(trainer.precision), pl_module))

    @never_raises
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._session.stop()
        self._buffer.pass_on(trainer)

    @never_raises
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._session.stop(failed=True)
        self._buffer.pass_on(trainer)

    @never_raises
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._session.enter("epoch")

    @never_raises
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._session.enter("epoch")  # An epoch that is resumed in its middle has no start.
        self._updates = trainer.global_step

    @never_raises
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        counts = training_batch_counts(batch)
        self._samples += counts.samples or 0
        self._tokens += counts.tokens
        if trainer.global_step != self._updates or not trainer.optimizers:  # Else its gradients only accumulate.
            step(self._samples, self._tokens)
            self._samples = self._tokens = 0
        self._buffer.pass_on(trainer)

    @never_raises
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._session.leave("epoch")

    @never_raises
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._session.enter("sanity check" if trainer.sanity_checking else "validation")

    @never_raises
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._session.leave("sanity check" if trainer.sanity_checking else "validation")

    @never_raises
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._session.enter("test")

    @never_raises
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._session.leave("test")

    @never_raises
    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._session.enter("predict")

    @never_raises
    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._session.leave("predict")
