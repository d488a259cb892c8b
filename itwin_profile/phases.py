"""`phase` and `step`: the marks that training code makes, and the books that keep them.

This is the only code on the training loop's hot path. It takes no lock: each thread writes its own
ledger, and the monitor's thread only reads.
"""

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import ParamSpec, TypeVar

from itwin_profile.messages import PhasePath, Progress, Span

P = ParamSpec("P")
R = TypeVar("R")

# Shorter spans are only counted: no sensor can tell their energy, and they may come by the million.
SHORTEST_SPAN_S = 0.1
MOST_PHASES = 1000
OTHER_PHASES = "(other phases)"


class _Node:
    """One place in one thread's tree of phases."""

    __slots__ = ("children", "count", "entered", "path", "seconds")

    def __init__(self, path: PhasePath) -> None:
        self.path = path
        self.children: dict[str, _Node] = {}
        self.count = 0
        self.seconds = 0.0
        self.entered = (0.0, 0, 0, 0)  # time, steps, samples, tokens


class _Ledger:
    __slots__ = ("closed", "last_step_at", "nodes", "samples", "spans", "stack", "steps", "thread", "tokens")

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.stack = [_Node(())]
        self.nodes: list[_Node] = []
        self.spans: deque[Span] = deque()
        self.steps = self.samples = self.tokens = 0
        self.last_step_at = 0.0
        self.closed = False

    def add_child(self, parent: _Node, name: str) -> _Node:
        # Names such as f"step {i}" must not grow the tree without end.
        name = str(name) if len(self.nodes) < MOST_PHASES else OTHER_PHASES
        if name not in parent.children:
            parent.children[name] = _Node((*parent.path, name))
            self.nodes.append(parent.children[name])
        return parent.children[name]

    def span(self, node: _Node, end: float) -> Span:
        start, steps, samples, tokens = node.entered
        made = (self.steps - steps, self.samples - samples, self.tokens - tokens)
        return Span(node.path, node.count, start, end, *made)


class _ThisThread(threading.local):
    ledger: _Ledger | None = None


_this_thread = _ThisThread()
_open_books: list["PhaseBook"] = []


class PhaseBook:
    """Collects the marks of one measured call. Threads with no monitor of their own write to the oldest."""

    def __init__(self) -> None:
        self._ledgers: list[_Ledger] = []
        self._retired = Progress()

    def open(self) -> None:
        _open_books.append(self)
        self.join()

    def join(self) -> _Ledger:
        ledger = _this_thread.ledger = _Ledger()
        self._ledgers.append(ledger)
        return ledger

    def close(self) -> None:
        _open_books.remove(self)
        for ledger in self._ledgers:
            ledger.closed = True

    def collect(self, now: float) -> Progress:
        """Totals since the start, and the spans that have ended since the last call."""
        progress = self._retired.totals()
        for ledger in list(self._ledgers):
            is_finished = not ledger.thread.is_alive() and len(ledger.stack) == 1
            _add_totals(ledger, progress)
            while ledger.spans:
                progress.ended.append(ledger.spans.popleft())
            progress.running += [ledger.span(node, now) for node in ledger.stack[1:] if node.entered[0] <= now]
            if is_finished:
                _add_totals(ledger, self._retired)
                self._ledgers.remove(ledger)
        return progress


def _add_totals(ledger: _Ledger, progress: Progress) -> None:
    progress.steps += ledger.steps
    progress.samples += ledger.samples
    progress.tokens += ledger.tokens
    progress.last_step_at = max(progress.last_step_at, ledger.last_step_at)
    for node in list(ledger.nodes):
        count, seconds = progress.tallies.get(node.path, (0, 0.0))
        progress.tallies[node.path] = (count + node.count, seconds + node.seconds)


def _join_oldest_book() -> _Ledger | None:
    return next((book.join() for book in _open_books[:1]), None)


def _synchronize() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class phase:  # noqa: N801 - used as a function is
    """Name a part of training, as a context manager or decorator. Does nothing while no monitor runs.

    GPUs run behind the CPU, so queued kernels count for whichever phase is open when they run.
    `synchronize=True` waits for the GPU at both ends, which is exact but slows training.
    """

    __slots__ = ("_name", "_synchronize")

    def __init__(self, name: str, synchronize: bool = False) -> None:
        self._name = name
        self._synchronize = synchronize

    def __enter__(self) -> None:
        if not _open_books:
            return
        ledger = _this_thread.ledger
        if (ledger is None or ledger.closed) and (ledger := _join_oldest_book()) is None:
            return
        if self._synchronize:
            _synchronize()
        parent = ledger.stack[-1]
        node = parent.children.get(self._name) or ledger.add_child(parent, self._name)
        node.entered = (monotonic(), ledger.steps, ledger.samples, ledger.tokens)
        ledger.stack.append(node)

    def __exit__(self, *exception: object) -> None:
        ledger = _this_thread.ledger
        if ledger is None or ledger.closed or len(ledger.stack) == 1:
            return
        if self._synchronize:
            _synchronize()
        node = ledger.stack[-1]
        if node.path[-1] == self._name:
            ledger.stack.pop()
        elif (left := self._leave_out_of_order(ledger)) is None:
            return
        else:
            node = left
        now = monotonic()
        seconds = now - node.entered[0]
        if seconds >= SHORTEST_SPAN_S:
            ledger.spans.append(ledger.span(node, now))
        node.count += 1
        node.seconds += seconds

    def _leave_out_of_order(self, ledger: _Ledger) -> _Node | None:
        """Generators and coroutines interleave phases, and a phase may be older than the monitor."""
        for depth in range(len(ledger.stack) - 1, 0, -1):
            if ledger.stack[depth].path[-1] in (str(self._name), OTHER_PHASES):
                return ledger.stack.pop(depth)
        return None

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def marked(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return marked


def step(samples: int = 0, tokens: int = 0) -> None:
    """Count one training step of this rank, and what it consumed. Does nothing while no monitor runs."""
    if not _open_books:
        return
    ledger = _this_thread.ledger
    if (ledger is None or ledger.closed) and (ledger := _join_oldest_book()) is None:
        return
    ledger.steps += 1
    # int() keeps tensors and NumPy scalars out of the sampler.
    ledger.samples += int(samples or 0)
    ledger.tokens += int(tokens or 0)
    ledger.last_step_at = monotonic()


def _forget_books() -> None:
    """A forked DataLoader worker has no thread that would empty its ledger."""
    _open_books.clear()
    _this_thread.ledger = None


os.register_at_fork(after_in_child=_forget_books)
