"""What a batch holds, read from shapes alone so that nothing waits for the GPU."""

import math
from collections.abc import Mapping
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
