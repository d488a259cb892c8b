"""From a batch's loss to an update of the weights: accumulation, the scaling of fp16's gradients, and clipping."""

from typing import Any

import torch
from torch import nn

from itwin_profile.trainer.config import TrainingConfig
from itwin_profile.trainer.loaders import Batch


class WeightUpdater:
    """Several batches give the gradient that one batch of all their samples would."""

    def __init__(self, config: TrainingConfig, scaler: Any) -> None:
        self._batches_per_step: int = config.gradient_accumulation_steps
        self._max_norm: float | None = config.gradient_clip_norm
        self._scaler = scaler
        self.waiting_batches = 0  # whose gradients wait for the next update

    def ends_step(self, batch: Batch) -> bool:
        return batch.is_last or self.waiting_batches + 1 == self._batches_per_step

    def begin(self, optimizer: Any) -> None:
        """The gradients stay until now, so that whoever overrides `train_step` can look at them."""
        if not self.waiting_batches:
            optimizer.zero_grad()

    def backward(self, loss: torch.Tensor, batch: Batch, loader: Any) -> None:
        if self._batches_per_step > 1:
            loss = loss * self._share_of_step(batch, loader)
        if self._scaler is not None:
            loss = self._scaler.scale(loss)
        loss.backward()  # type: ignore[no-untyped-call]

    def end(self, optimizer: Any, batch: Batch) -> None:
        if not self.ends_step(batch):
            self.waiting_batches += 1
            return
        self.waiting_batches = 0
        if self._max_norm is not None:
            if self._scaler is not None:
                self._scaler.unscale_(optimizer)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self._max_norm)
        if self._scaler is None:
            optimizer.step()
        else:
            self._scaler.step(optimizer)
            self._scaler.update()

    def _share_of_step(self, batch: Batch, loader: Any) -> float:
        """An epoch's last step may be short. Where a loader does not tell its sizes ahead, all batches weigh alike."""
        batch_size, sampler = getattr(loader, "batch_size", None), getattr(loader, "sampler", None)
        if not (batch_size and batch.samples and hasattr(sampler, "__len__")):
            return 1 / self._batches_per_step
        total = min(len(sampler), len(loader) * batch_size)  # type: ignore[arg-type]  # The loader may drop a short batch.
        left = total - (batch.number - self.waiting_batches) * batch_size
        return float(batch.samples / min(left, self._batches_per_step * batch_size))
