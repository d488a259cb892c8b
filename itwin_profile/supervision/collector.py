"""Calls the user's `on_collect` in their own process, on a thread that it may block as it likes."""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from itwin_profile.delivery.courier import Courier
from itwin_profile.loggers.entries import Entry, Metrics
from itwin_profile.messages import COLLECTOR
from itwin_profile.notices import Notify

OnCollect = Callable[[dict[str, float]], object]
_MERGE: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "min": min, "max": max}


class Collector:
    def __init__(self, on_collect: OnCollect, interval_s: float, notify: Notify) -> None:
        self._on_collect, self._interval_s = on_collect, interval_s
        self._waiting: deque[dict[str, float]] = deque(maxlen=100_000)
        self._is_wanted, self._is_slow = True, False
        self.courier = Courier(COLLECTOR, self, min(interval_s / 2, 0.1), notify)

    def put(self, entry: Entry) -> None:
        if self._is_wanted and isinstance(entry, Metrics):
            self._waiting.append(entry.values)

    def deliver(self, has_ended: bool) -> None:
        while self._waiting and self._is_wanted:
            # A callback that cannot keep up gets all that it missed in one call.
            intervals = [self._waiting.popleft() for _ in range(len(self._waiting) if self._is_slow else 1)]
            called_at = time.monotonic()
            self._is_wanted = self._on_collect(_merge(intervals)) is not False
            self._is_slow = time.monotonic() - called_at > self._interval_s

    def close(self, outcome: str) -> None:
        pass


def _merge(intervals: list[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for interval in intervals for key in interval)
    return {
        key: _MERGE.get(key.rpartition("/")[2], max)([interval[key] for interval in intervals if key in interval])
        for key in keys
    }
