"""What a batch holds, read so that nothing waits for the GPU. An odd batch counts as empty."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import is_dataclass
from itertools import islice
from typing import Any, NamedTuple

from itwin_profile.common.log import log_error

# This runs on the training thread, and a batch may hold a million numbers.
_MAX_PARTS = 100
_MAX_MASK_ENTRIES = 1 << 20
_BATCH_AXIS = "_itwin_profile_batch_axis"  # on an iterator, as its first full batch showed it


class BatchCounts(NamedTuple):
    """The work in one batch."""

    samples: int | None  # None where that is not certain
    tokens: int = 0  # less the padding, where a mask tells it
    padding: int | None = None  # None with no mask that can be read


def count_batch(batch: Any, samples: int | None) -> BatchCounts:
    try:
        return BatchCounts(samples, *_count_tokens(batch))
    except Exception as error:  # A nested tensor, say, has a `shape` that raises.
        log_error("cannot count a batch's tokens", error)
        return BatchCounts(samples)


def count_samples(batch: Any) -> int:
    """The length of the first array in the batch; 0 if there is none."""
    return next((shape[0] for shape in islice(shapes_of(batch), _MAX_PARTS) if shape and shape[0]), 0)


def shapes_of(batch: Any) -> Iterator[tuple[int, ...]]:
    """Those of its arrays, and the lengths of its lists of texts."""
    try:
        for part in _leaves(batch):
            yield tuple(map(int, part.shape)) if hasattr(part, "shape") else (len(part),)
    except Exception as error:
        log_error("cannot count a batch's samples", error)


def tensors_of(batch: Any) -> list[Any]:
    return [part for part in _leaves(batch) if hasattr(part, "is_cuda")]


def loader_batch_size(iterator: Any, batch: Any) -> int | None:
    """The size of the batch that a DataLoader's iterator has just given. None where that is not certain."""
    sampler = iterator._index_sampler
    if type(sampler).__name__ == "BatchSampler" and isinstance(sampler.sampler, Sized):
        left = len(sampler.sampler) - (iterator._num_yielded - 1) * sampler.batch_size
        if left > 0:  # A sampler may give more than it says.
            return int(min(sampler.batch_size, left))
    if getattr(iterator._collate_fn, "__name__", "") == "default_collate":
        return count_samples(batch) or None
    if not iterator._auto_collation:
        return _size_of_ready_batch(batch)
    return _size_of_collated_batch(iterator, batch, getattr(sampler, "batch_size", None))


def _size_of_ready_batch(batch: Any) -> int | None:
    """With `batch_size=None` the dataset makes the batches, and their arrays agree on the first dimension."""
    lengths = {shape[:1] for shape in shapes_of(batch)}
    return next(iter(lengths.pop()), 1) if len(lengths) == 1 else None


def _size_of_collated_batch(iterator: Any, batch: Any, full_size: int | None) -> int | None:
    """A stream's batch has the loader's size in one of its first two dimensions, unless it is a worker's last."""
    if full_size is None:
        return None
    if isinstance(batch, list) and len(batch) == full_size:
        return full_size
    sizes = next(shapes_of(batch), ())[:2]
    if full_size in sizes:
        vars(iterator).setdefault(_BATCH_AXIS, sizes.index(full_size))
    axis = vars(iterator).get(_BATCH_AXIS)
    return min(sizes[axis], full_size) if axis is not None and axis < len(sizes) else full_size


def _leaves(batch: Any) -> Iterator[Any]:
    pending = [batch]  # the next to be looked at last
    for _ in range(_MAX_PARTS):
        if not pending:
            return
        part = pending.pop()
        if hasattr(part, "shape") or (isinstance(part, list | tuple) and part and isinstance(part[0], str)):
            yield part
        else:
            pending += reversed(list(islice(_parts_of(part), _MAX_PARTS)))


def _parts_of(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, list | tuple):
        return () if batch and isinstance(batch[0], int | float) else batch
    return getattr(batch, "__dict__", {}).values() if is_dataclass(batch) else ()


def _text_inputs(batch: Any) -> Mapping[str, Any] | None:
    """The mapping that has `input_ids`. It may stand beside the labels."""
    for part in batch[:2] if isinstance(batch, list | tuple) else [batch]:
        if isinstance(part, Mapping) and "input_ids" in part:
            return part
    return None


def _count_tokens(batch: Any) -> tuple[int, int | None]:
    """The tokens of `input_ids`, and its padding."""
    if (inputs := _text_inputs(batch)) is None or (shape := getattr(inputs["input_ids"], "shape", None)) is None:
        return 0, None
    size = int(math.prod(shape))
    mask: Any = inputs.get("attention_mask")
    if getattr(mask, "shape", None) != shape or not size or str(getattr(mask, "device", "cpu")) != "cpu":
        return size, None
    rows = mask.detach().numpy() if hasattr(mask, "detach") else mask  # NumPy counts on this thread alone.
    rows = rows[:: math.ceil(size / _MAX_MASK_ENTRIES)]
    tokens = round(int((rows != 0).sum()) * size / rows.size)
    return tokens, size - tokens
