"""Counts the steps of torch's optimisers, and the samples that DataLoaders feed them, in a loop that marks neither.

Nothing is put on a model or an optimiser. The hooks stay once they are there, and do nothing while no monitor runs.
"""

import functools
import os
import sys
import weakref
from time import monotonic
from typing import Any

from itwin_profile.common.log import log_error, suppress_and_log
from itwin_profile.hooks import optimizers
from itwin_profile.hooks.library_calls import FETCH_BATCH, Function, wrap
from itwin_profile.monitor.batches import count_tokens, loader_batch_size
from itwin_profile.monitor.loader_workers import follow_workers
from itwin_profile.monitor.phases import PhaseTracker, current_tracker
from itwin_profile.recording.steps import LoaderFacts

_MIN_FED_SHARE = 0.5  # of the steps. With fewer, the DataLoader is not what feeds them.
_LOW_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
_FEED = "_itwin_profile_feed"


@functools.cache
def install() -> None:
    optimizers.on_step(_count_optimizer_step)
    wrap(FETCH_BATCH, _counting_batches)
    follow_workers()


class _Feed:
    """The batches that one iterator of a DataLoader has given since the last step."""

    def __init__(self, iterator: Any, loop: "TrainingLoop") -> None:
        self.loop, self.workers = loop, iterator._num_workers
        self.is_persistent = bool(iterator._persistent_workers)
        self.samples: int | None = 0  # None if a batch's size is not certain
        self.tokens = 0
        self.first_batch_wait_s = self.other_wait_s = 0.0
        self.has_fed = self.is_exhausted = False
        self.passed_over_at = -2  # the step at which its batches were taken for a validation's


class TrainingLoop:
    """Tells steps from the calls of optimisers, and training batches from the others."""

    def __init__(self, tracker: PhaseTracker) -> None:
        self._tracker, self._counter = tracker, tracker.counter
        self._stepped: dict[int, weakref.ref[Any]] = {}  # the optimisers of the current step
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self.feeds: dict[_Feed, None] = {}  # that have given batches since the last step, the latest last
        self._steps = self._fed_steps = 0
        self._is_certain, self._cores = True, _cores_of_this_rank()
        self._first_batch_wait_s = self._other_wait_s = 0.0

    def add_optimizer_step(self, optimizer: Any) -> None:
        """Several optimisers make one step, which ends when one of them comes again."""
        is_again = id(optimizer) in self._stepped
        if not is_again and optimizer not in self._seen:
            self._seen.add(optimizer)
            is_again = bool(self.feeds) or any(
                each() is None for each in self._stepped.values()
            )  # It replaces another.
            self._note_precision(optimizer)
        if is_again or not self._stepped:
            self._stepped.clear()
            self._add_step()
        self._stepped[id(optimizer)] = weakref.ref(optimizer)

    def _add_step(self) -> None:
        self._steps += 1
        feeds, counter = self._take_training_feeds(), self._counter
        samples, tokens = sum(feed.samples or 0 for feed in feeds), sum(feed.tokens for feed in feeds)
        for feed in feeds:
            self._is_certain &= feed.samples is not None
            if self._steps > 1:  # The very first wait belongs to the start-up.
                self._first_batch_wait_s += feed.first_batch_wait_s
            self._other_wait_s += feed.other_wait_s
            waits_s = (self._first_batch_wait_s, self._other_wait_s)
            counter.loader = LoaderFacts(feed.workers, feed.is_persistent, self._cores, *waits_s)
        for feed in self.feeds:
            feed.samples, feed.tokens, feed.first_batch_wait_s, feed.other_wait_s = 0, 0, 0.0, 0.0
        self.feeds.clear()
        self._fed_steps += bool(feeds)
        if counter.is_automatic:
            with self._tracker.lock:
                counter.knows_samples = self._is_certain and self._fed_steps > _MIN_FED_SHARE * self._steps
                self._tracker.add_step(samples, tokens, 0.0)

    def _take_training_feeds(self) -> list[_Feed]:
        """The iterator that has fed earlier steps, or at an epoch's start the one that gave the last batch."""
        feeds = [feed for feed in self.feeds if feed.has_fed]
        new = [feed for feed in self.feeds if not feed.has_fed]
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
        first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
        self._counter.precision = self._counter.precision or _LOW_PRECISIONS.get(str(getattr(first, "dtype", "")))


def _training_loop() -> TrainingLoop | None:
    if (tracker := current_tracker()) is None:
        return None
    tracker.auto_steps = tracker.auto_steps or TrainingLoop(tracker)
    return tracker.auto_steps  # type: ignore[no-any-return]


def _count_optimizer_step(optimizer: Any) -> None:
    try:  # Cheaper than `suppress_and_log`.
        if (loop := _training_loop()) is not None:
            loop.add_optimizer_step(optimizer)
    except Exception as error:
        log_error("cannot count a step", error)


def _counting_batches(fetch: Function) -> Function:
    torch = sys.modules["torch"]

    @functools.wraps(fetch)
    def fetch_and_count(iterator: Any) -> Any:
        if (tracker := current_tracker()) is None:
            return fetch(iterator)
        timed_fetch = tracker.timer.begin_fetch() if tracker.timer is not None else None
        began_at = monotonic()
        try:
            batch = fetch(iterator)
        except BaseException as error:
            if feed := vars(iterator).get(_FEED):
                feed.is_exhausted = True
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # As without us.
            raise
        finally:
            if timed_fetch is not None:
                timed_fetch.end()
        try:
            tracker.counter.batches += 1
            if torch.is_grad_enabled():
                _count_batch(iterator, batch, monotonic() - began_at)
        except Exception as error:
            log_error("cannot count a batch", error)
        return batch

    return fetch_and_count


def _count_batch(iterator: Any, batch: Any, wait_s: float) -> None:
    if (loop := _training_loop()) is None:
        return
    if (feed := vars(iterator).get(_FEED)) is None or feed.loop is not loop:
        feed = vars(iterator)[_FEED] = _Feed(iterator, loop)
    size = loader_batch_size(iterator, batch)
    feed.samples = None if size is None or feed.samples is None else feed.samples + size
    feed.tokens += count_tokens(batch)
    feed.is_exhausted = False
    if iterator._num_yielded == 1:
        feed.first_batch_wait_s += wait_s
    else:
        feed.other_wait_s += wait_s
    loop.feeds.pop(feed, None)
    loop.feeds[feed] = None
    if len(loop.feeds) > 100:  # A loop that never steps.
        del loop.feeds[next(iter(loop.feeds))]


def _cores_of_this_rank() -> float:
    cores: float = len(os.sched_getaffinity(0))
    if cores == os.cpu_count():  # Nothing has bound it to cores of its own.
        cores /= max(int(size) if (size := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal() else 1, 1)
    with suppress_and_log("no limit of a container's CPU is known"), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = limit.read().split()
        cores = cores if quota == "max" else min(cores, int(quota) / int(period))
    return max(cores, 1.0)
