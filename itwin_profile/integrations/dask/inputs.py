"""Checks the classifier's X, y and model against each other, before any worker starts to train."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from itwin_profile.errors import ConfigError
from itwin_profile.integrations.dask.arrays import as_array, is_lazy, to_tensor
from itwin_profile.integrations.dask.prediction import class_scores

_TRIAL_ROWS = 2


def features(X: Any, model: nn.Module, needs_length: bool = True) -> Any:
    """As floats, except for the integers that a model with an embedding looks up."""
    X = X.to_dask_array() if hasattr(X, "to_dask_array") else X
    if needs_length or not is_lazy(X):
        X = as_array(X, "X")
    if X.shape[0] == 0 or 0 in X.shape[1:]:
        raise ConfigError("X is empty")
    if X.ndim < 2:
        raise ConfigError("X must have a row for each sample; for a single feature, use X.reshape(-1, 1)")
    is_indices = X.dtype.kind in "iu" and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    if X.dtype.kind not in "biufO":
        raise ConfigError(f"X must hold numbers, not {X.dtype}")
    try:
        X = X.astype(np.int64 if is_indices else torch.empty(0).numpy().dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"X must hold numbers: {error}") from None
    if not is_lazy(X) and not np.isfinite(X).all():
        raise ConfigError("X contains NaN or infinity")
    return X


def column_names(X: Any) -> list[str] | None:
    """Those of a data frame, if they are all text."""
    names = list(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def labels(y: Any) -> Any:
    y = as_array(y, "y")
    if y.shape[1:] not in ((), (1,)):
        raise ConfigError(f"y must hold one label for each row, but has the shape {y.shape}")
    return y[:, 0] if y.ndim == 2 else y


def encode(y: Any) -> tuple[NDArray[Any], Any]:
    """The sorted classes, and each row's place among them. Of a Dask array, only the classes come here."""
    try:
        if is_lazy(y):
            found = y.map_blocks(np.unique, chunks=((np.nan,) * y.npartitions,), meta=np.empty(0, y.dtype)).compute()
        classes = np.unique(found if is_lazy(y) else y)
    except TypeError as error:
        raise ConfigError(f"y has missing labels, or labels of several types: {error}") from None
    if classes.dtype.kind == "f" and not (np.isfinite(classes) & (classes == classes.round())).all():
        raise ConfigError("y must hold class labels, but has continuous or missing values")
    if len(classes) < 2:
        raise ConfigError(f"y must have at least two classes, but has only one class: {classes[0]}")
    # The scheduler unpickles the graph. With a function of ours in it, it would stand still to import torch.
    to_codes = partial(np.searchsorted, classes)
    return classes, y.map_blocks(to_codes, meta=np.empty(0, np.intp)) if is_lazy(y) else to_codes(y)


def try_model(model: nn.Module, X: Any, class_count: int) -> None:
    """Run it on rows of zeros. That also gives lazy layers their weights, which DDP needs them to have."""
    try:
        with torch.no_grad():
            output = model.eval()(to_tensor(np.zeros((_TRIAL_ROWS, *X.shape[1:]), X.dtype)))
    except Exception as error:
        raise ConfigError(f"the model does not take rows of X, whose shape is {X.shape[1:]}: {error}") from error
    shape = tuple(class_scores(output).shape) if isinstance(output, torch.Tensor) else ()
    if len(shape) != 2 or shape[0] != _TRIAL_ROWS or shape[1] < class_count:
        given = f"the shape {tuple(output.shape)}" if shape else f"a {type(output).__name__}"
        raise ConfigError(
            f"y has {class_count} classes and the model must return a logit for each, "
            f"but for {_TRIAL_ROWS} rows it returns {given}"
        )
