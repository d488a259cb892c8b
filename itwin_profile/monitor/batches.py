"""What a batch holds, read from shapes alone so that nothing waits for the GPU. An odd batch counts as empty."""

import math
from collections.abc import Iterable, Mapping, Sized
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

from itwin_profile.common.log import log_error

_MAX_PARTS = 100  # that are looked at. This runs on the training thread, and a batch may hold a million numbers.


def count_samples(batch: Any) -> int:
    """The length of the first array in the batch; 0 if there is none."""
    try:
        return _first_length(batch)
    except Exception as error:  # A nested tensor, say, has a `shape` that raises.
        log_error("cannot count a batch's samples", error)
        return 0


def _first_length(batch: Any) -> int:
    pending = [batch]  # the next to be looked at last
    for _ in range(_MAX_PARTS):
        if not pending:
            break
        part = pending.pop()
        if (shape := getattr(part, "shape", None)) is not None:
            if len(shape) and shape[0]:
                return int(shape[0])
        elif isinstance(part, list | tuple) and part and isinstance(part[0], str):
            return len(part)
        else:
            pending += reversed(list(islice(_parts_of(part), _MAX_PARTS)))
    return 0


def _parts_of(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, list | tuple):
        return () if batch and isinstance(batch[0], int | float) else batch
    return getattr(batch, "__dict__", {}).values() if is_dataclass(batch) else ()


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
