"""Records CUDA events as a guest in the user's process, and reads the time between them once they have passed.

Only the training thread calls CUDA. It never waits, makes no context, and asks nothing during a graph's capture.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from itwin_profile.common.log import log_error, suppress_and_log, warn_once
from itwin_profile.common.redaction import describe
from itwin_profile.common.threads import thread_id
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.hooks import cuda_graphs
from itwin_profile.monitor.torch_devices import reserved_MiB, started_cuda

_MAX_PENDING = 2048  # twice the kernels that CUDA queues before it blocks the host
_MAX_READS_AT_ONCE = 8  # Each event adds at most one interval, so this catches up.
_DEVICE_CHECK_PERIOD_S = 10.0  # A check takes about 0.1 ms for each visible GPU.


class Stamp(NamedTuple):
    """A recorded event, and where it is."""

    event: Any
    device: int
    stream: Any


class _Interval(NamedTuple):
    """Two events that the GPU may not have reached yet."""

    start: Stamp
    end: Stamp
    on_passed: Callable[[float], None]


class CudaEvents:
    """Events on the device where torch holds most memory. After any error there are no more."""

    def __init__(self, training_thread: int) -> None:
        self.training_thread = training_thread
        self.is_broken = False
        self._pending: deque[_Interval] = deque()
        self._device: int | None = None
        self._device_check_due = 0.0

    def record(self, beside: Stamp | None = None) -> Stamp | None:
        """An event on the stream of `beside`, or else on the current one. None where there can be none now."""
        stamp: Stamp | None = self._with_cuda(lambda cuda: self._record(cuda, beside))
        return stamp

    def measure(self, start: Stamp | None, end: Stamp | None, on_passed: Callable[[float], None]) -> bool:
        """Have `on_passed` called with the seconds between two events. False if they cannot be compared."""
        if start is None or end is None or start.device != end.device or len(self._pending) >= _MAX_PENDING:
            return False
        self._pending.append(_Interval(start, end, on_passed))
        return True

    def read_all_passed(self) -> None:
        self._with_cuda(lambda cuda: self._read_passed(_MAX_PENDING))

    def allocated_MiB(self) -> tuple[float, float] | None:
        """All that torch has ever allocated on the device, and what it still holds, by its allocator's statistics."""
        with suppress_and_log("torch does not tell its allocations"):  # Not every allocator keeps them.
            if self._device is not None and (cuda := started_cuda()):
                stats = cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
                return stats["allocated"] / BYTES_PER_MIB, stats["current"] / BYTES_PER_MIB
        return None

    def check_device_soon(self) -> None:
        self._device_check_due = 0.0

    def _with_cuda(self, action: Callable[[Any], Any]) -> Any:
        """The one way to CUDA, which keeps the rules above."""
        if self.is_broken or thread_id() != self.training_thread:
            return None
        try:
            if (cuda := started_cuda()) is None:
                return None
            with cuda_graphs.capture_lock:
                return None if cuda_graphs.is_capturing(cuda) else action(cuda)
        except Exception as error:
            self.is_broken = True
            log_error("CUDA events cannot be used", error)
            warn_once(f"CUDA events cannot be used ({describe(error)}); training goes on")
            return None

    def _record(self, cuda: Any, beside: Stamp | None) -> Stamp | None:
        if self._device is None or monotonic() >= self._device_check_due:
            held_MiB = reserved_MiB(cuda)
            self._device = max(held_MiB, key=held_MiB.__getitem__, default=None)
            self._device_check_due = monotonic() + _DEVICE_CHECK_PERIOD_S
        if self._device is None:
            return None
        stream = beside.stream if beside and beside.device == self._device else cuda.current_stream(self._device)
        event = cuda.Event(enable_timing=True)
        event.record(stream)
        self._read_passed(_MAX_READS_AT_ONCE)
        return Stamp(event, self._device, stream)

    def _read_passed(self, limit: int) -> None:
        for _ in range(min(limit, len(self._pending))):
            start, end, on_passed = self._pending[0]
            if not (end.event.query() and start.event.query()):  # They may be on different streams.
                return
            self._pending.popleft()
            on_passed(max(start.event.elapsed_time(end.event) / 1e3, 0.0))
