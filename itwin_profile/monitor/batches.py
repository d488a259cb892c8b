"""What a batch holds, read from shapes alone so that nothing waits for the GPU. An odd batch counts as empty."""

import math
from collections.abc import Mapping, Sized
from dataclasses import is_dataclass
from typing import Any

from itwin_profile.common.log import log_error


def count_samples(batch: Any) -> int:
    """The length of the first array in the batch; 0 if there is none."""
    try:
        return _first_length(batch)
    except Exception as error:  # A nested tensor, say, has a `shape` that raises.
        log_error("cannot count a batch's samples", error)
        return 0


def _first_length(batch: Any) -> int:
    if (shape := getattr(batch, "shape", None)) is not None:
        return int(shape[0]) if len(shape) else 0
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], str):
            return len(batch)
        parts = list(batch)
    else:
        parts = list(getattr(batch, "__dict__", {}).values()) if is_dataclass(batch) else []
    return next(filter(None, map(_first_length, parts)), 0)


def count_tokens(batch: Any) -> int:
    """The size of `input_ids`, padding included; 0 if there is none."""
    try:
        shape = getattr(batch.get("input_ids"), "shape", None) if isinstance(batch, Mapping) else None
        return 0 if shape is None else int(math.prod(shape))
    except Exception as error:
        log_error("cannot count a batch's tokens", error)
        return 0


def loader_batch_size(iterator: Any, batch: Any) -> int | None:
    """The size of the batch that a DataLoader's iterator has just given. None where a `collate_fn` hides it."""
    if getattr(iterator._collate_fn, "__name__", "") == "default_collate":
        return count_samples(batch) or None
    sampler = iterator._index_sampler
    if type(sampler).__name__ == "BatchSampler" and isinstance(sampler.sampler, Sized):
        return max(
            min(int(sampler.batch_size), len(sampler.sampler) - (iterator._num_yielded - 1) * sampler.batch_size), 0
        )
    return size if (size := count_samples(batch)) == getattr(sampler, "batch_size", None) else None
