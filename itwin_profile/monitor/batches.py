"""What a batch holds, read from shapes alone so that nothing waits for the GPU."""

import math
import sys
from collections.abc import Mapping, Sized
from dataclasses import is_dataclass
from typing import Any


def count_samples(batch: Any) -> int:
    """The length of the first array in the batch; 0 if there is none."""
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
    return next(filter(None, map(count_samples, parts)), 0)


def count_tokens(batch: Any) -> int:
    """The size of `input_ids`, padding included; 0 if there is none."""
    shape = getattr(batch.get("input_ids"), "shape", None) if isinstance(batch, Mapping) else None
    return 0 if shape is None else int(math.prod(shape))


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


def precision_name(dtype: str) -> str | None:
    """From a dtype, or from Lightning's `precision`, where that is known to be the one of the matrix products."""
    if "bf" in dtype:
        return "bf16"
    if "32" in dtype:
        return "fp32" if sys.modules["torch"].get_float32_matmul_precision() == "highest" else "tf32"
    return "fp16" if "16" in dtype else None
