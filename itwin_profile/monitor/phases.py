"""`phase` and `step`, with which training code marks its parts, and the tracker that counts them.

This is the only code on the training loop's hot path.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from itwin_profile.common.text import encodable
from itwin_profile.common.threads import RLock, thread_id
from itwin_profile.hooks import cuda_graphs
from itwin_profile.monitor.gpu_timer import GPUTimer
from itwin_profile.monitor.steps import StepCounter
from itwin_profile.monitor.torch_devices import reserved_MiB, started_cuda
from itwin_profile.recording.steps import FIRST_STEPS, Basis, StepRecord
from itwin_profile.sampler.protocol import PhasePath, Progress, Span

P = ParamSpec("P")
R = TypeVar("R")


# Shorter spans are only counted: no sensor can tell their energy, and they may come by the million.
MIN_SPAN_S = 0.1

MAX_PHASES = 1000  # Further phases count as OTHER_PHASES.
MAX_DEPTH = 16
OTHER_PHASES = "(other phases)"
_MAX_FLOPS = 1e30


class _Node:
    """One place in the tree of phases. Its time runs while any thread or coroutine is in it."""

    __slots__ = ("children", "count", "entered", "open", "parent", "path", "seconds", "spans")

    def __init__(self, path: PhasePath, parent: "_Node | None") -> None:
        self.path, self.parent = path, parent
        self.children: dict[str, _Node] = {}
        self.count = self.open = self.spans = 0
        self.seconds = 0.0
        self.entered = (0.0, 0, 0, 0)  # time, steps, samples, tokens


class PhaseTracker:
    """Counts the phases and steps of one measured call. Threads with no monitor of their own use the oldest."""

    def __init__(self) -> None:
        self.lock = RLock()  # A signal handler may mark a phase too.
        self.root, self.is_closed = _Node((), None), False
        self.counter = StepCounter()
        self.stepping_thread: int | None = None  # which made the last training step
        self.timer: GPUTimer | None = None
        self.auto_steps: Any = None  # the state of `auto_steps.py`
        self.on_first_step: Callable[[int], None] = lambda steps: None
        self.worker_address: Any = None  # to which DataLoader workers send their stack samples
        self.last_save: tuple[float, int] | None = None  # its instant, and the steps until then
        self.ended: list[Span] = []
        self._nodes: list[_Node] = []

    def open(self) -> None:
        _open_trackers.append(self)
        _this_thread.tracker = self

    def close(self) -> None:
        self.is_closed = True
        if self in _open_trackers:
            _open_trackers.remove(self)

    def child(self, parent: _Node, name: str) -> _Node:
        """A phase inside itself, as in a recursion, is the same phase. Names such as f"step {i}" have a limit."""
        is_full = len(self._nodes) >= MAX_PHASES or len(parent.path) >= MAX_DEPTH
        name, node = encodable(str(name)), parent
        if is_full and name not in parent.path:
            name = OTHER_PHASES
        while name in node.path[:-1] and node.parent:
            node = node.parent
        if name not in parent.children and node.path[-1:] != (name,):
            self._nodes.append(node := _Node((*parent.path, name), parent))
        return parent.children.setdefault(name, node)

    def span(self, node: _Node, end: float) -> Span:
        start, steps, samples, tokens = node.entered
        counter = self.counter
        counts = (counter.steps - steps, counter.samples - samples, counter.tokens - tokens)
        steps, samples, tokens = (max(count, 0) for count in counts)  # `step` may have taken over meanwhile.
        return Span(node.path, node.spans, start, end, steps, samples * counter.knows_samples, tokens)

    def count_step(
        self, basis: Basis, samples: int, tokens: int, flops: float = 0.0, knows_samples: bool = True
    ) -> None:
        with self.lock:
            counter = self.counter
            if basis is not counter.basis and not counter.accepts(basis):
                return
            counter.knows_samples = knows_samples
            counter.add(samples, tokens, flops)
            if basis is not Basis.BATCH:  # Batches may be fetched ahead, on a thread that feeds no GPU.
                self.stepping_thread = thread_id()
            if counter.steps <= FIRST_STEPS:
                self.on_first_step(counter.steps)
            if self.timer is not None:
                self.timer.add_step(counter.last, self.stepping_thread)

    def merge_steps(self, basis: Basis) -> None:
        """The steps so far were only one."""
        with self.lock:
            if basis is self.counter.basis:
                samples, tokens = self.counter.samples, self.counter.tokens
                self.counter.clear()
                self.count_step(basis, samples, tokens)

    def totals(self, now: float) -> Progress:
        """The totals and the open spans."""
        with self.lock:
            counter = self.counter
            progress = Progress(counter.steps, last_step_at=counter.last_step_at, first_steps=counter.first[:])
            if counter.knows_samples:
                progress.samples, progress.tokens = counter.samples, counter.tokens
            progress.tallies = {node.path: (node.count, node.seconds) for node in self._nodes}
            progress.running = [self.span(node, now) for node in self._nodes if node.open and node.entered[0] <= now]
        return progress

    def collect(self, now: float) -> Progress:
        """The same, with what the steps were like, and the spans that have ended since the last call."""
        with self.lock:
            progress, counter = self.totals(now), self.counter
            progress.ended, self.ended = self.ended, []
            progress.batches, progress.long_step = counter.batches, counter.take_long_step()
            progress.last_save = self.last_save
            progress.record = StepRecord(
                step_bins=dict(counter.bins),
                precision=counter.precision,
                flops_note=counter.flops_note,
                trainer_keys=counter.trainer_keys,
                basis=None if counter.basis is None else int(counter.basis),
            )
            if (loop := self.auto_steps) is not None:
                progress.record.loader = loop.loader
                progress.record.masked_tokens, progress.record.padding = loop.masked_tokens, loop.padding
                if counter.basis is not Basis.GENERATION:
                    progress.record.unmasked_tokens = loop.tokens - loop.masked_tokens
            if counter.steps > FIRST_STEPS:
                progress.steady_end = counter.last
            if self.timer is not None:
                progress.record.gpu_times = self.timer.times({node.path: node.spans for node in self._nodes})
                progress.step_sizes = self.timer.steps.sizes()
                if progress.steady_end is not None:
                    progress.steady_end = self.timer.steps.steady_end(counter.first[-1], counter.last, now)
        return progress


class _ThisThread(threading.local):
    """The tracker of the monitor that a thread has started."""

    tracker: PhaseTracker | None = None


_this_thread = _ThisThread()
_open_trackers: list[PhaseTracker] = []
# The innermost open phase of this thread or coroutine: its name, node and tracker, and the same for the one around it.
_innermost: ContextVar[tuple[str, _Node, PhaseTracker, Any] | None] = ContextVar("itwin_profile_phase", default=None)


def _oldest_tracker() -> PhaseTracker | None:
    return next(iter(_open_trackers[:1]), None)


def current_tracker() -> PhaseTracker | None:
    tracker = _this_thread.tracker
    return _oldest_tracker() if tracker is None or tracker.is_closed else tracker


def note_precision(precision: str | None) -> None:
    """Say in which precision the matrix products run: bf16, fp16, tf32, fp32 or fp8."""
    if precision and (tracker := current_tracker()) is not None:
        tracker.counter.precision = precision


def note_unknown_flops(reason: str) -> None:
    """Say why the steps have no count of FLOPs, and so no MFU."""
    if (tracker := current_tracker()) is not None:
        tracker.counter.flops_note = reason


def note_trainer_keys(keys: list[str]) -> None:
    """Say which keys of its YAML file `TorchTrainer` serves in this job, so that advice can name them."""
    if (tracker := current_tracker()) is not None:
        tracker.counter.trainer_keys = keys


def _remove_outer(name: str) -> Any:
    """Take a phase from among the open ones, since generators leave theirs out of order."""
    entry, inner = _innermost.get(), []
    while entry is not None and entry[0] != name:
        inner.append(entry)
        entry = entry[3]
    if entry is not None:
        outer = entry[3]
        for inner_phase in reversed(inner):
            outer = (*inner_phase[:3], outer)
        _innermost.set(outer)
    return entry


def _is_being_compiled() -> bool:
    """True only for torch's compiler, which then leaves a mark out of its graph, with no break and no guard."""
    return bool(getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", _never)())


def _never() -> bool:
    return False


def _synchronize() -> None:
    """Wait for each GPU that the job uses. During a graph's capture nothing runs, and a wait would spoil it."""
    if cuda := started_cuda():
        for ordinal in () if cuda_graphs.is_capturing(cuda) else reserved_MiB(cuda):
            cuda.synchronize(ordinal)


class phase:  # noqa: N801 - used as a function is
    """Name a part of training, as a context manager or decorator. Does nothing while no monitor runs.

    GPUs run behind the CPU, so queued kernels count for whichever phase is open when they run.
    `synchronize=True` waits for the GPU at both ends, which is exact but slows training.
    """

    __slots__ = ("_entry", "_name", "_synchronize")

    def __init__(self, name: str, synchronize: bool = False) -> None:
        self._name = name
        self._synchronize = synchronize
        self._entry: Any = None

    def __enter__(self) -> None:
        if _is_being_compiled() or not _open_trackers:
            return
        tracker = _this_thread.tracker
        if (tracker is None or tracker.is_closed) and (tracker := _oldest_tracker()) is None:
            return
        if self._synchronize:
            _synchronize()
        if (outer := _innermost.get()) is not None and outer[2].is_closed:
            outer = None
        parent = outer[1] if outer is not None and outer[2] is tracker else tracker.root
        with tracker.lock:
            node = parent.children.get(self._name) or tracker.child(parent, self._name)
            node.open += 1
            if node.open == 1:
                counter = tracker.counter
                node.entered = (monotonic(), counter.steps, counter.samples, counter.tokens)
                if tracker.timer is not None:
                    tracker.timer.enter_phase(node.path)
        self._entry = entry = (self._name, node, tracker, outer)
        _innermost.set(entry)

    def __exit__(self, *exception: object) -> None:
        if _is_being_compiled() or not _open_trackers:
            return
        if (entry := _innermost.get()) is not None and entry[0] == self._name:
            _innermost.set(entry[3])
        elif (entry := _remove_outer(self._name) or self._entry) is None:  # The last: entered on another thread.
            return  # The phase is older than the monitor.
        self._entry = None
        _, node, tracker, _ = entry
        if self._synchronize:
            _synchronize()
        with tracker.lock:
            node.count += 1
            was_open, node.open = node.open, max(node.open - 1, 0)
            if was_open == 1:
                now = monotonic()
                if now - node.entered[0] >= MIN_SPAN_S:
                    tracker.ended.append(tracker.span(node, now))
                node.seconds += now - node.entered[0]
                node.spans += 1
                if tracker.timer is not None:
                    tracker.timer.leave_phase(node.path)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def marked(*args: P.args, **kwargs: P.kwargs) -> R:
            if _is_being_compiled():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return marked


def step(samples: int = 0, tokens: int = 0, flops: float = 0) -> None:
    """Count one training step of this rank, with what it consumed and computed. Does nothing while no monitor runs.

    The first call takes over from the automatic count.
    """
    if _is_being_compiled() or not _open_trackers or (tracker := current_tracker()) is None:
        return
    # Tensors and NumPy scalars must not reach the sampler.
    samples, tokens, flops = int(samples or 0), int(tokens or 0), float(flops or 0.0)
    tracker.count_step(Basis.MARK, samples, tokens, flops if 0.0 < flops < _MAX_FLOPS else 0.0)


def _forget_trackers() -> None:
    """A forked DataLoader worker has no thread that would collect its phases."""
    for tracker in _open_trackers[:]:
        tracker.close()


os.register_at_fork(after_in_child=_forget_trackers)
