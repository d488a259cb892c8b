"""Times steps, phases and loading on the GPU's own clock, with CUDA events that are read once they have passed."""

import copy
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from itwin_profile.common.log import suppress_and_warn
from itwin_profile.recording.steps import FIRST_STEPS, GPUTimes, bin_of

_MAX_PENDING = 4096


class CudaTimer:
    """It never waits for the GPU, and calls CUDA only from the thread that trains. Hold the tracker's lock."""

    def __init__(self) -> None:
        self._times, self._has_times, self._is_broken = GPUTimes(), False, False
        self._pending: deque[tuple[Any, Any, Callable[[float], None]]] = deque()
        self._starts: dict[object, Any] = {}
        self._steps = 0

    def times(self) -> GPUTimes | None:
        return copy.deepcopy(self._times) if self._has_times else None

    def enter(self, what: object) -> None:
        self._starts[what] = self._record()

    def leave(self, path: tuple[str, ...]) -> None:
        self._measure(self._starts.pop(path, None), self._record(), partial(self._add_phase, "/".join(path)))

    def leave_loading(self) -> None:
        """No kernel is queued during a fetch, so the GPU has nothing to do between the events around it."""
        if (start := self._starts.pop("loading", None)) is not None and self._steps >= FIRST_STEPS:
            self._measure(start, self._record(), self._add_loading)

    def step(self, steps: int) -> None:
        start, self._steps = self._starts.get("step"), steps
        self.enter("step")
        self._measure(start if steps > FIRST_STEPS else None, self._starts["step"], self._add_step)

    def _record(self) -> Any:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if self._is_broken or cuda is None or not cuda.is_initialized():
            return None
        self._is_broken = True
        with suppress_and_warn("CUDA events cannot be used"):
            event = None
            if not cuda.is_current_stream_capturing():  # A CUDA graph allows no question about an event.
                self._read_passed()
                (event := cuda.Event(enable_timing=True)).record()
            self._is_broken = False
            return event
        return None

    def _measure(self, start: Any, end: Any, add: Callable[[float], None]) -> None:
        if start is not None and end is not None and len(self._pending) < _MAX_PENDING:
            self._pending.append((start, end, add))

    def _read_passed(self) -> None:
        while self._pending and self._pending[0][0].query() and self._pending[0][1].query():
            start, end, add = self._pending.popleft()
            add(max(start.elapsed_time(end) / 1e3, 0.0))
            self._has_times = True

    def _add_step(self, seconds: float) -> None:
        self._times.step_bins[bin_of(seconds)] = self._times.step_bins.get(bin_of(seconds), 0) + 1

    def _add_phase(self, path: str, seconds: float) -> None:
        self._times.phases_s[path] = self._times.phases_s.get(path, 0.0) + seconds

    def _add_loading(self, seconds: float) -> None:
        self._times.loading_s += seconds
