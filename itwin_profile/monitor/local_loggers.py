"""The destinations that stay in the training process: `on_collect`, and loggers that the sampler cannot have."""

import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.redaction import describe
from itwin_profile.common.retry import RefusedError
from itwin_profile.common.units import mean
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.entries import Entry, Metrics

OnCollect = Callable[[dict[str, float]], object]
_MAX_WAITING_ENTRIES = 100_000
_MERGE: dict[str, Callable[[list[float]], float]] = {"mean": mean, "min": min, "max": max}

_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def pickle_for_sampler(logger: Any) -> bytes | None:
    """None for a logger that must stay here: one that cannot be pickled, or is not ours.

    itwinai's loggers do pickle, and their copy would then end the user's run.
    """
    if not isinstance(logger, Logger) or logger.stays_in_trainer:
        return None
    import cloudpickle

    # A class from the user's own files travels by value, or the sampler would import their script.
    modules = {sys.modules.get(kind.__module__) for kind in type(logger).__mro__}
    own = [
        module
        for module in modules
        if module
        and not module.__name__.startswith("itwin_profile.")
        and not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        with suppress_and_log(f"{type(logger).__name__} cannot be pickled, and stays in the trainer"):
            return bytes(cloudpickle.dumps(logger))
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    return None


class RelayQueue:
    """Entries that the sampler has sent back, waiting for an exporter in this process."""

    def __init__(self) -> None:
        self.waiting: deque[Entry] = deque()

    def put(self, entry: Entry) -> None:
        if len(self.waiting) < _MAX_WAITING_ENTRIES:
            self.waiting.append(entry)

    def entries(self, has_ended: bool) -> Iterator[Entry]:
        while self.waiting:
            yield self.waiting[0]
            self.waiting.popleft()


class CollectLogger(Logger):
    """Passes each interval's statistics to `on_collect`, until that returns False."""

    takes_metric_prefix = False

    def __init__(self, on_collect: OnCollect, interval_s: float, queue: RelayQueue) -> None:
        self._on_collect, self._interval_s, self._queue = on_collect, interval_s, queue
        self._held: list[dict[str, float]] = []
        self._is_wanted, self._is_slow = True, False

    def log(self, *args: Any, **kwargs: Any) -> None:
        """The sampler sends it nothing but samples."""

    def log_metrics(self, metrics: Metrics) -> None:
        if self._is_wanted:
            self._held.append(metrics.values)
        # A callback that cannot keep up gets all that it missed in one call.
        if self._held and not (self._is_slow and len(self._queue.waiting) > 1):
            intervals, self._held, called_at = self._held, [], time.monotonic()
            try:
                self._is_wanted = self._on_collect(_merge(intervals)) is not False
            except Exception as error:  # It is never called twice with the same interval.
                raise RefusedError(describe(error)) from error
            self._is_slow = time.monotonic() - called_at > self._interval_s


def _merge(intervals: list[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for interval in intervals for key in interval)
    return {
        key: _MERGE.get(key.rpartition("/")[2], max)([interval[key] for interval in intervals if key in interval])
        for key in keys
    }
