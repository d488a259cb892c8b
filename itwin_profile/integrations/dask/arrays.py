"""NumPy and Dask arrays as training data: checks them, and fetches one rank's rows."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dask
import dask.array as da
import numpy as np
import torch
from distributed import get_worker, worker_client

from itwin_profile.errors import ConfigError


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "to_dask_array")


def is_lazy(array: object) -> bool:
    return isinstance(array, da.Array)


def as_array(value: Any, name: str) -> Any:
    """A NumPy array, or a Dask array whose length is known. No rows are fetched."""
    if hasattr(value, "to_dask_array"):
        value = value.to_dask_array()
    if hasattr(value, "toarray"):
        raise ConfigError(f"{name} is sparse; make it dense with .toarray()")
    if not is_lazy(value):
        value = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    elif any(math.isnan(length) for length in value.shape):  # As after filtering. The workers count the rows.
        value = value.copy().compute_chunk_sizes()
    if not value.ndim:
        raise ConfigError(f"{name} must be an array with a row for each sample, not a single value")
    return value


def count_rows(arrays: Sequence[Any], name: str) -> int:
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise ConfigError(f"{name} have different numbers of rows: {' and '.join(map(str, lengths))}")
    if not lengths[0]:
        raise ConfigError(f"{name} are empty")
    return lengths[0]


def share_of(rows: int, rank: int, world_size: int) -> slice:
    """Every rank gets as many rows, or one would wait for ever for a batch that the others lack.

    Where the rows do not divide evenly, some neighbours have one in common. None is left out.
    """
    start = rank * rows // world_size
    return slice(start, start + math.ceil(rows / world_size))


def fetch(arrays: Sequence[Any], rows: slice) -> list[torch.Tensor]:
    parts = [array[rows] for array in arrays]
    if any(map(is_lazy, parts)):
        with _cluster_of_this_worker() as client:
            parts = dask.compute(*parts, scheduler=client)  # type: ignore[attr-defined,no-untyped-call]
    return [to_tensor(part) for part in parts]


def _cluster_of_this_worker() -> AbstractContextManager[Any]:
    try:
        get_worker()
    except ValueError:
        return nullcontext()
    return worker_client()  # Gives up the calling task's thread, which may be the worker's only one.


def to_tensor(array: Any) -> torch.Tensor:
    """Floats become torch's default type, which is that of a model's weights."""
    # Torch takes neither a read-only buffer nor negative strides.
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor
