"""Counts the steps of a loop that marks none: its updates of the weights, or else its batches.

Nothing is put on a model or an optimiser. The hooks stay once they are there, and do nothing while no monitor runs.
"""

import functools
import weakref
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any

from itwin_profile.common.cores import cores_of_rank
from itwin_profile.common.log import log_error
from itwin_profile.common.ranks import Rank
from itwin_profile.hooks import optimizers
from itwin_profile.monitor.batches import BatchCounts, tensors_of
from itwin_profile.monitor.fetches import follow_fetches, forget_fetches
from itwin_profile.monitor.generation import follow_generation
from itwin_profile.monitor.loader_facts import describe_loader, follow_construction
from itwin_profile.monitor.loader_workers import follow_workers
from itwin_profile.monitor.phases import PhaseTracker, current_tracker
from itwin_profile.recording.steps import Basis, LoaderFacts

_MIN_FED_SHARE = 0.5  # of the steps. With fewer, the DataLoader is not what feeds them.
_MAX_UPDATES_OF_A_BATCH = 16  # A critic gets 5. With many more, the loader is not what turns the loop.
_MAX_FEEDS = 100  # between two steps
_MAX_SEARCHED_WEIGHTS = 16
_LOW_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
_FEED = "_itwin_profile_feed"


@functools.cache
def install() -> None:
    optimizers.on_step(_count_optimizer_step)
    follow_fetches()
    follow_construction()
    follow_workers()
    follow_generation()


class _Feed:
    """The batches that one iterator of a DataLoader has given since the last step."""

    def __init__(self, iterator: Any, batch: Any, loop: "TrainingLoop") -> None:
        self.loop, self.facts = loop, describe_loader(iterator, batch)
        self.batch_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(batch))  # of the first
        self.has_fed = self.is_exhausted = False
        self.passed_over_at = -2  # the step at which its batches were taken for a validation's
        self.clear()

    def clear(self) -> None:
        self.samples: int | None = 0  # None if a batch's size is not certain
        self.batches = self.tokens = self.padding = self.masked_tokens = 0
        self.first_batch_wait_s = self.other_wait_s = 0.0

    def add(self, counts: BatchCounts, wait_s: float, is_first: bool) -> None:
        self.samples = None if counts.samples is None or self.samples is None else self.samples + counts.samples
        self.batches += 1
        self.tokens += counts.tokens
        if counts.padding is not None:
            self.padding += counts.padding
            self.masked_tokens += counts.tokens
        self.is_exhausted = False
        if is_first:
            self.first_batch_wait_s += wait_s
        else:
            self.other_wait_s += wait_s


class TrainingLoop:
    """Tells steps from the calls of optimisers, and training batches from the others."""

    def __init__(self, tracker: PhaseTracker, rank: Rank) -> None:
        self._tracker, self._counter = tracker, tracker.counter
        self._cores = cores_of_rank(rank)
        self._updated: dict[tuple[int, int], weakref.ref[Any]] = {}  # in the current step: optimiser and first weight
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._updates_of_batch = self._updates_per_step = 0  # The second is 0 until the loop has shown it.
        self._feeds: dict[_Feed, None] = {}  # that have given batches since the last step, the latest last
        self._clear_totals()
        forget_fetches()

    def _clear_totals(self) -> None:
        self._steps = self._fed_steps = self._fed_bytes = 0
        self._early_steps = 0  # before any batch, as in the warm-up of a CUDA graph
        self._last_feed: _Feed | None = None
        self._is_certain = True
        self._first_batch_wait_s = self._other_wait_s = 0.0
        self.tokens = 0
        self.padding = self.masked_tokens = 0  # of the batches that had a mask

    @property
    def loader(self) -> LoaderFacts | None:
        """That which fed the last step."""
        if self._last_feed is None:
            return None
        return replace(
            self._last_feed.facts,
            cores=self._cores,
            first_batch_wait_s=self._first_batch_wait_s,
            other_wait_s=self._other_wait_s,
            step_bytes=self._fed_bytes / max(self._steps, 1),
        )

    def add_batch(self, iterator: Any, batch: Any, counts: BatchCounts, wait_s: float, may_train: bool) -> None:
        if (feed := vars(iterator).get(_FEED)) is None or feed.loop is not self:
            feed = vars(iterator)[_FEED] = _Feed(iterator, batch, self)
        if not self._seen and not self._counter.is_training:
            self._count_batch_as_step(feed, counts, wait_s, iterator._num_yielded == 1)
        if not may_train:
            return
        if feed.has_fed and not self._updates_per_step:
            self._learn_updates_per_step()
        feed.add(counts, wait_s, iterator._num_yielded == 1)
        self._feeds.pop(feed, None)
        self._feeds[feed] = None
        if len(self._feeds) > _MAX_FEEDS:
            del self._feeds[next(iter(self._feeds))]

    def note_exhausted(self, iterator: Any) -> None:
        if feed := vars(iterator).get(_FEED):
            feed.is_exhausted = True

    def add_optimizer_step(self, optimizer: Any) -> None:
        """Several optimisers, or one for each group of weights, make one update. It ends when one comes again."""
        if not self._seen:  # The batches so far were no steps after all.
            self._clear_totals()
        key = (id(optimizer), id(_first_updated_weight(optimizer)))
        is_again = key in self._updated
        if not is_again and optimizer not in self._seen:
            self._seen.add(optimizer)
            replaces_another = any(each() is None for each in self._updated.values())
            is_again = replaces_another or any(not feed.has_fed for feed in self._feeds)
            self._note_precision(optimizer)
        if is_again or not self._updated:
            self._updated.clear()
            self._updates_of_batch += 1
            if self._feeds or self._updates_of_batch > self._updates_per_step or not self._steps:
                self._add_step()
        self._updated[key] = weakref.ref(optimizer)

    def _learn_updates_per_step(self) -> None:
        """The loop has come round to its next batch. If it made several steps on the first, those were one."""
        updates = self._steps - self._early_steps
        self._updates_per_step = updates if updates <= _MAX_UPDATES_OF_A_BATCH else 1
        if self._updates_per_step > 1 and not self._early_steps:
            self._steps = 1
            self._tracker.merge_steps(Basis.UPDATE)

    def _count_batch_as_step(self, feed: _Feed, counts: BatchCounts, wait_s: float, is_first: bool) -> None:
        self._steps += 1
        batch = copy(feed)  # The feed itself keeps its batches, in case an optimiser's step follows.
        batch.clear()
        batch.add(counts, wait_s, is_first)
        self._add_to_totals(batch)
        self._tracker.count_step(Basis.BATCH, counts.samples or 0, counts.tokens, knows_samples=self._is_certain)

    def _add_step(self) -> None:
        self._steps += 1
        self._updates_of_batch = 1
        feeds = self._take_training_feeds() if self._feeds else []
        samples = tokens = 0
        for feed in feeds:
            samples += feed.samples or 0
            tokens += feed.tokens
            self._add_to_totals(feed)
        for feed in self._feeds:
            feed.clear()
        self._feeds.clear()
        self._fed_steps += bool(feeds)
        self._early_steps += not self._fed_steps
        is_fed = self._fed_steps > _MIN_FED_SHARE * self._steps
        self._tracker.count_step(Basis.UPDATE, samples, tokens, knows_samples=self._is_certain and is_fed)

    def _add_to_totals(self, feed: _Feed) -> None:
        self._last_feed = feed
        self._is_certain &= feed.samples is not None
        self._fed_bytes += feed.batches * feed.batch_bytes
        self.tokens += feed.tokens
        self.padding += feed.padding
        self.masked_tokens += feed.masked_tokens
        self._other_wait_s += feed.other_wait_s
        if self._steps > 1:  # The very first wait belongs to the start-up.
            self._first_batch_wait_s += feed.first_batch_wait_s

    def _take_training_feeds(self) -> list[_Feed]:
        """The iterator that has fed earlier steps, or at an epoch's start the one that gave the last batch."""
        feeds = [feed for feed in self._feeds if feed.has_fed]
        new = [feed for feed in self._feeds if not feed.has_fed]
        if new and all(feed.is_exhausted for feed in feeds):
            feeds.append(new.pop())
            feeds[-1].has_fed = True
        for feed in [*feeds, *new]:  # Two loaders that feed every step leave open what a sample is.
            self._is_certain &= feed.passed_over_at != self._steps - 1 or feed.is_exhausted
        for feed in new:
            feed.passed_over_at = self._steps
        return feeds

    def _note_precision(self, optimizer: Any) -> None:
        """Weights in fp32 prove nothing, since autocast may lower the products."""
        dtype = getattr(_first_updated_weight(optimizer), "dtype", "")
        self._counter.precision = self._counter.precision or _LOW_PRECISIONS.get(str(dtype))


def _first_updated_weight(optimizer: Any) -> Any:
    """DeepSpeed's ZeRO steps one optimiser once for each group of weights, which it puts in place in turn."""
    firsts = (group["params"][0] for group in optimizer.param_groups if group["params"])
    first = None
    for weight in islice(firsts, _MAX_SEARCHED_WEIGHTS):
        if weight.grad is not None:
            return weight
        first = weight if first is None else first
    return first


def _count_optimizer_step(optimizer: Any) -> None:
    try:  # Cheaper than `suppress_and_log`.
        if (tracker := current_tracker()) is not None and tracker.auto_steps is not None:
            tracker.auto_steps.add_optimizer_step(optimizer)
    except Exception as error:
        log_error("cannot count a step", error)
