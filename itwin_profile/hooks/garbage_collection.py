"""Times Python's garbage collections, during which no stack can be sampled.

The collector drops any exception of its callbacks. A signal's handler runs wherever Python code does, so a callback
written in Python would swallow Ctrl-C. Ours is put together from functions in C, and runs no Python code.
"""

import gc
import time
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import repeat

from itwin_profile import hooks

# A loop that allocates all the time collects some thousand times between two stack samples.
_MAX_EDGES = 20_000


class CollectionTimer:
    """The spans of the collections between `start` and `stop`."""

    def __init__(self) -> None:
        self._edges: deque[tuple[str, float]] = deque(maxlen=_MAX_EDGES)
        self._running_since: float | None = None
        # The collector calls `callback(edge, details)`, where `edge` is "start" or "stop". That looks up the
        # property of the same name, whose getter appends the edge and the time.
        stamps = type("Stamps", (), {"start": self._stamp("start"), "stop": self._stamp("stop")})
        self._callback = partial(getattr, stamps())

    def start(self) -> None:
        if "garbage_collection" not in hooks.disabled:
            gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with suppress(ValueError):  # It never started, or the program has cleared the list.
            gc.callbacks.remove(self._callback)

    def take(self, now: float) -> list[tuple[float, float]]:
        """The start and end of each collection since the last call. One that is still running counts until `now`."""
        spans = []
        for _ in range(len(self._edges)):
            edge, at = self._edges.popleft()
            if edge == "stop" and self._running_since is not None:
                spans.append((self._running_since, at))
            self._running_since = at if edge == "start" else None
        if self._running_since is not None:
            spans.append((self._running_since, now))
            self._running_since = now
        return spans

    def _stamp(self, edge: str) -> property:
        clock = iter(time.monotonic, None)
        appends = map(self._edges.append, zip(repeat(edge), clock))
        return property(partial(next, appends))
