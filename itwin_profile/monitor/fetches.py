"""Follows the batches that torch's DataLoaders give, and counts what each holds."""

import functools
import sys
from collections import deque
from time import monotonic
from typing import Any, NamedTuple

from itwin_profile.common.log import log_error
from itwin_profile.hooks.library_calls import DRAW_INDICES, FETCH_BATCH, Function, wrap
from itwin_profile.monitor.batches import BatchCounts, count_batch, count_samples, loader_batch_size, shapes_of
from itwin_profile.monitor.phases import PhaseTracker, current_tracker
from itwin_profile.recording.steps import Basis

_SIZES = "_itwin_profile_sizes"  # on an iterator: the length of each list of indices, by its batch's number
_MAX_SIZES = 10_000  # far more than any workers prefetch
_MAX_UNCLAIMED = 1024  # Hugging Face's `Trainer` fetches all the batches of a step ahead.


class _Fetched(NamedTuple):
    """A batch that a loader has given."""

    shape: tuple[int, ...] | None  # of its first array
    counts: BatchCounts


_unclaimed: deque[_Fetched] = deque(maxlen=_MAX_UNCLAIMED)


def follow_fetches() -> None:
    wrap(FETCH_BATCH, _counting_batches)
    wrap(DRAW_INDICES, _noting_sizes)


def forget_fetches() -> None:
    _unclaimed.clear()


def training_batch_counts(batch: Any) -> BatchCounts:
    """For a framework's batch, which is on the GPU by now. It is the oldest of its shape that a loader gave."""
    shape = next(shapes_of(batch), None)
    if not any(fetched.shape == shape for fetched in list(_unclaimed)):
        return count_batch(batch, count_samples(batch))
    while (fetched := _unclaimed.popleft()).shape != shape:
        pass
    return fetched.counts._replace(samples=fetched.counts.samples or count_samples(batch))


def _noting_sizes(draw: Function) -> Function:
    stream_kind = sys.modules["torch.utils.data.dataloader"]._DatasetKind.Iterable  # whose indices are only blanks

    @functools.wraps(draw)
    def draw_and_note(iterator: Any) -> Any:
        indices = draw(iterator)
        if current_tracker() is None:
            return indices
        if iterator._dataset_kind != stream_kind and iterator._auto_collation and hasattr(indices, "__len__"):
            sizes = vars(iterator).setdefault(_SIZES, {})
            if len(sizes) < _MAX_SIZES:
                sizes[getattr(iterator, "_send_idx", iterator._num_yielded)] = len(indices)
        return indices

    return draw_and_note


def _counting_batches(fetch: Function) -> Function:
    torch = sys.modules["torch"]

    @functools.wraps(fetch)
    def fetch_and_count(iterator: Any) -> Any:
        if (tracker := current_tracker()) is None or (loop := tracker.auto_steps) is None:
            return fetch(iterator)
        timed_fetch = tracker.timer.begin_fetch() if tracker.timer is not None else None
        began_at = monotonic()
        try:
            batch = fetch(iterator)
        except BaseException as error:
            loop.note_exhausted(iterator)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # As without us.
            raise
        finally:
            if timed_fetch is not None:
                timed_fetch.end()
        try:
            _count(tracker, iterator, batch, monotonic() - began_at, torch.is_grad_enabled())
        except Exception as error:
            log_error("cannot count a batch", error)
        return batch

    return fetch_and_count


def _count(tracker: PhaseTracker, iterator: Any, batch: Any, wait_s: float, may_train: bool) -> None:
    tracker.counter.batches += 1
    drawn = vars(iterator).get(_SIZES, {}).pop(iterator._num_yielded - 1, None)
    if not may_train and tracker.counter.is_training:
        return
    counts = count_batch(batch, drawn or loader_batch_size(iterator, batch))
    if may_train and tracker.counter.basis is not Basis.UPDATE:  # A framework, which claims them, marks its steps.
        _unclaimed.append(_Fetched(next(shapes_of(batch), None), counts))
    tracker.auto_steps.add_batch(iterator, batch, counts, wait_s, may_train)
