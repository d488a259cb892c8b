"""Reads a Lightning fit's best checkpoint, in the rank that knows it."""

import os
from typing import Any

from itwin_profile.integrations.callback_session import never_raises
from itwin_profile.integrations.lightning import EitherCallback
from itwin_profile.launch.mailbox import Mailbox, NodeResult


class ResultCallback(EitherCallback):
    """Posts a fit's best checkpoint."""

    def __init__(self, mailbox: str) -> None:
        self._mailbox = Mailbox(mailbox)

    @never_raises
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._post_result(trainer)

    @never_raises
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            self._post_result(trainer)

    def _post_result(self, trainer: Any) -> None:
        if trainer.local_rank == 0:
            self._mailbox.post_result(result_of(trainer.checkpoint_callbacks, trainer.node_rank))


def result_of(checkpoints: list[Any], node_rank: int) -> NodeResult:
    """From the first `ModelCheckpoint` that has a score, else the first that has saved anything."""
    checkpoints = [checkpoint for checkpoint in checkpoints if hasattr(checkpoint, "best_model_score")]
    for checkpoint in checkpoints:
        if checkpoint.best_model_score is not None:
            return NodeResult(
                node_rank, checkpoint.monitor, float(checkpoint.best_model_score), _absolute(checkpoint.best_model_path)
            )
    monitor = next((checkpoint.monitor for checkpoint in checkpoints if checkpoint.monitor), None)
    # With nothing monitored, Lightning's "best" is the latest.
    paths = [checkpoint.last_model_path or checkpoint.best_model_path for checkpoint in checkpoints]
    return NodeResult(node_rank, monitor, None, _absolute(next(filter(None, paths), None)))


def _absolute(path: Any) -> str | None:
    if not path:
        return None
    return str(path) if "://" in str(path) else os.path.abspath(path)
