"""Applies a trained model to rows, here or in a Dask graph. The scheduler imports this, so it avoids Lightning."""

from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from itwin_profile.integrations.dask.arrays import is_lazy, to_tensor


@dataclass(frozen=True)
class Predictor:
    """`model` is on the CPU, in evaluation mode."""

    model: nn.Module
    classes: NDArray[Any]
    batch_size: int

    def probabilities(self, X: Any) -> Any:
        return self._map(Predictor._probabilities, X, np.dtype(float), (len(self.classes),))

    def labels(self, X: Any) -> Any:
        return self._map(Predictor._labels, X, self.classes.dtype, ())

    def _map(self, method: Any, X: Any, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> Any:
        if not is_lazy(X):
            return method(self, X)
        within_row = range(1, X.ndim)
        return X.rechunk(dict.fromkeys(within_row, -1)).map_blocks(
            _on_block,
            method,
            dask.delayed(self, traverse=False),  # type: ignore[attr-defined]  # One copy in the graph, for all blocks.
            drop_axis=list(within_row),
            new_axis=[1] if row_shape else None,
            chunks=(X.chunks[0], *row_shape),
            meta=np.empty((0, *row_shape), dtype),
        )

    def _probabilities(self, rows: NDArray[Any]) -> NDArray[Any]:
        probabilities = np.empty((len(rows), len(self.classes)))
        with torch.no_grad():
            for start in range(0, len(rows), self.batch_size):
                batch = slice(start, start + self.batch_size)
                # A model may have outputs to spare, as when a fold lacks a class.
                scores = class_scores(self.model(to_tensor(rows[batch])))[:, : len(self.classes)]
                probabilities[batch] = scores.double().softmax(dim=1).numpy()
        return probabilities

    def _labels(self, rows: NDArray[Any]) -> NDArray[Any]:
        labels: NDArray[Any] = self.classes[self._probabilities(rows).argmax(axis=1)]
        return labels


def class_scores(output: torch.Tensor) -> torch.Tensor:
    """A column for each class. A single logit is that of the second of two classes."""
    if output.ndim == 1 or output.shape[1:] == (1,):
        logit = output.reshape(-1, 1)
        return torch.cat([torch.zeros_like(logit), logit], dim=1)
    return output


def _on_block(rows: NDArray[Any], method: Any, predictor: Predictor) -> Any:
    return method(predictor, rows)
