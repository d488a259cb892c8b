"""Decides when the training thread's stack is sampled, and for how much time each sample stands."""

import math
import random
import time
from collections.abc import Callable
from contextlib import nullcontext

from itwin_profile.hooks.garbage_collection import CollectionTimer
from itwin_profile.hooks.switch_interval import on_time
from itwin_profile.monitor.training_stack import TrainingStack
from itwin_profile.recording.lines import COMPILATION, DENSE_SAMPLE_PERIOD_S, GARBAGE_COLLECTION, START_UP, CodeLocation
from itwin_profile.sampler.protocol import StackSample

_MIN_PERIOD_S = 0.065  # Each sample takes the interpreter from training for about 0.25 ms.
_MAX_PERIOD_S = 0.5
_SAMPLES_WANTED = 400  # The period grows with the call's age: a long call has samples enough.
# A sample that is this late has waited for the training thread to let go of the lock. `on_time` costs a wake-up more.
_HELD_UP_S = (0.0006, 0.0048)
_MAX_HELD_UP_SHARE = 0.15
_MIN_COLLECTION_S = 0.002


def sample_period_s(age_s: float, is_dense: bool) -> float:
    return DENSE_SAMPLE_PERIOD_S if is_dense else min(max(age_s / _SAMPLES_WANTED, _MIN_PERIOD_S), _MAX_PERIOD_S)


class StackSampler:
    """Samples one thread's stack when `due`, and names the location of each sample."""

    def __init__(
        self,
        stack: TrainingStack,
        origin: float,
        collections: CollectionTimer,
        on_sample: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self._on_sample = on_sample
        self._stack = stack
        self._collections = collections
        self._origin = self._sampled_at = self._slot_end = self.due = origin
        self.is_dense = False  # The sampler asks for this while it cannot tell the lines of a step apart.
        self._random = random.Random()  # Not the global one, whose sequence the user may have seeded.
        self._held_up_share = 0.0  # a moving average
        self._samples: list[StackSample] = []

    def sample(self) -> None:
        was_held_up = _HELD_UP_S[0] < time.monotonic() - self.due < _HELD_UP_S[1]
        self._held_up_share += (was_held_up - self._held_up_share) / 16
        with on_time(self.due) if self._held_up_share > _MAX_HELD_UP_SHARE else nullcontext():
            site, now = self._stack.site(), time.monotonic()
        if site is not None:
            paused_s = self._sample_collections(site, now)
            self._samples.append(StackSample(now, max(now - self._sampled_at - paused_s, 0.0), site))
            self._on_sample(now - self._sampled_at)
        period_s = sample_period_s(now - self._origin, self.is_dense)
        # At a random point of each slot, so as not to beat with a loop of the same period.
        slot_start = max(self._slot_end, now)
        self._sampled_at, self._slot_end = now, slot_start + period_s
        self.due = slot_start + self._random.uniform(0, period_s)

    def _sample_collections(self, after: CodeLocation, now: float) -> float:
        """Add the samples that the collections since the last one have held up. Returns their seconds."""
        total_s = 0.0
        for start, end in self._collections.take(now):
            start, end = max(start, self._sampled_at), min(end, now)
            if end - start <= _MIN_COLLECTION_S:
                continue
            site = self._collection_site(after)
            count = min(math.ceil((end - start) / DENSE_SAMPLE_PERIOD_S), 100)
            each_s, total_s = (end - start) / count, total_s + end - start
            self._samples += [StackSample(start + (number + 0.5) * each_s, each_s, site) for number in range(count)]
        return total_s

    def _collection_site(self, after: CodeLocation) -> CodeLocation:
        if after.cause in (START_UP, COMPILATION):  # Collections are part of that work, and `gc.freeze` comes too late.
            return after
        return CodeLocation("host", GARBAGE_COLLECTION, self._stack.collecting_line() or after.inside or after.location)

    def take(self) -> list[StackSample]:
        samples, self._samples = self._samples, []
        return samples
