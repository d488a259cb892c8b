"""What the trainer shows as it goes: a bar of epochs, and each batch's loss."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOSS_DELAY_S = 1.0  # A host is seldom further ahead of its GPU.


@contextmanager
def epoch_bar(done: int, epochs: int, is_shown: bool) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yields the function to call with each epoch's metrics."""
    bar = Progress(
        "epoch",
        MofNCompleteColumn(),
        BarColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        disable=not is_shown,
        refresh_per_second=2,
    )

    def advance(metrics: Mapping[str, float]) -> None:
        losses = " ".join(f"{name} {value:.3g}" for name, value in metrics.items() if name.endswith("loss"))
        bar.update(task, advance=1, description=losses)

    with bar:
        task = bar.add_task("", total=epochs, completed=done)
        yield advance


class BatchLossLog:
    """Logs each batch's loss. Reading one from a GPU waits for its whole queue, so that is done once a second."""

    def __init__(self, log: Callable[..., None], device: torch.device) -> None:
        self._log, self._is_delayed = log, device.type == "cuda"
        self._waiting: deque[tuple[Any, int, int]] = deque()
        self._logged_at = time.monotonic()

    def __enter__(self) -> "BatchLossLog":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:  # After an error of the GPU, reading from it would raise another.
            self._flush()

    def add(self, loss: Any, step: int, batch_idx: int) -> None:
        if isinstance(loss, torch.Tensor) and (self._is_delayed or loss.requires_grad):
            loss = loss.detach().clone()  # A CUDA graph's next replay writes over its results.
        self._waiting.append((loss, step, batch_idx))
        if not self._is_delayed or time.monotonic() - self._logged_at >= _LOSS_DELAY_S:
            self._flush()

    def _flush(self) -> None:
        while self._waiting:
            loss, step, batch_idx = self._waiting.popleft()
            self._log(loss, "train_batch_loss", step=step, batch_idx=batch_idx)
        self._logged_at = time.monotonic()
