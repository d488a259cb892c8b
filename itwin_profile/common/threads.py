"""Threads that a measured program does not notice.

They are the system's own even after gevent or eventlet has patched `threading`. `threading.enumerate` does not
list them, so a program that joins all its threads does not wait for ours. They take no signal, so a program that blocks
one does not get it through them.
"""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any, ClassVar, TypeVar

from itwin_profile.common.log import suppress_and_log

Result = TypeVar("Result")


def unpatched(module: str, name: str) -> Any:
    """A name of the standard library, as it was before any monkey-patching for green threads."""
    if gevent := sys.modules.get("gevent.monkey"):
        return gevent.get_original(module, name)
    if eventlet := sys.modules.get("eventlet.patcher"):
        return getattr(eventlet.original(module), name)
    return getattr(import_module(module), name)


thread_id: Callable[[], int] = unpatched("_thread", "get_ident")
Lock: Callable[[], threading.Lock] = unpatched("_thread", "allocate_lock")
RLock: Callable[[], threading.RLock] = unpatched("_thread", "RLock")
sleep: Callable[[float], None] = unpatched("time", "sleep")
_start_thread = unpatched("_thread", "start_new_thread")
# All but those that a thread causes itself.
_BLOCKED_SIGNALS = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


def can_read_stacks() -> bool:
    """Without the interpreter lock, reading another thread's frames can crash (cpython issue 118680)."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def threads_in_python() -> set[int]:
    """The threads that have a Python stack now, whoever started them."""
    found: set[int] = set()
    _call_without_collections(partial(found.update, chain.from_iterable(starmap(sys._current_frames, [()]))))
    return found


def stack_of(thread: int, max_depth: int = 1000) -> list[FrameType]:
    """A thread's frames, the innermost first. Never walk another thread's stack in any other way."""
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    links: Iterable[Any] = chain(innermost, repeat("f_back", max_depth - 1))
    frames: list[FrameType] = []
    _call_without_collections(partial(frames.extend, takewhile(bool, accumulate(links, getattr))))
    return frames


def _call_without_collections(walk: Callable[[], None]) -> None:
    """`walk` reads other threads' frames, and must run no Python code.

    Python 3.11 makes frame objects on demand, and crashes if a garbage collection lets the thread move on meanwhile.
    So collections are off for the walk. It is all one call into C, and no other thread can see them off.
    """
    if can_read_stacks():
        list(map(methodcaller("__call__"), (gc.disable, walk, gc.enable) if gc.isenabled() else (walk,)))


class Event:
    """A flag that is set once. Waiting costs half of what `threading.Event` does."""

    def __init__(self) -> None:
        self._is_set, self._lock = False, Lock()
        self._lock.acquire()

    def set(self) -> None:
        self._is_set = True
        with suppress(RuntimeError):  # It is set already.
            self._lock.release()

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout_s: float | None = None) -> bool:
        _unlist_own_thread()
        if not self._is_set and self._lock.acquire(timeout=-1 if timeout_s is None else max(timeout_s, 0)):
            self.set()  # For the next waiter.
        return self._is_set


class Wakeup:
    """Lets one thread sleep until a time, or until another wakes it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._lock.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # It is set already.
            self._lock.release()

    def wait_until(self, at: float | None) -> bool:
        """Whether it was woken before the `time.monotonic()` instant `at`."""
        _unlist_own_thread()
        return self._lock.acquire(timeout=-1 if at is None else max(at - time.monotonic(), 0))


class Thread:
    """A daemon thread that starts at once. Raises RuntimeError where none can."""

    running: ClassVar[set[int]] = set()  # their ids

    def __init__(self, target: Callable[[], object]) -> None:
        self._has_ended = Event()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:  # A new thread has the mask of the one that starts it.
            signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
            self._id = _start_thread(self._run, (target,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def join(self, timeout_s: float) -> bool:
        """Whether it has ended."""
        return self._id != thread_id() and self._has_ended.wait(timeout_s)

    def _run(self, target: Callable[[], object]) -> None:
        self.running.add(thread_id())
        try:
            with suppress_and_log("a thread failed"):
                target()
        finally:
            _unlist_own_thread()
            self.running.discard(thread_id())
            self._has_ended.set()


def _unlist_own_thread() -> None:
    """`threading` lists a foreign thread for good once any code, such as `logging`, has asked for `current_thread`."""
    if thread_id() in Thread.running:
        threading._active.pop(thread_id(), None)  # type: ignore[attr-defined]


def call_within(timeout_s: float, function: Callable[[], Result]) -> Result | None:
    """For work on a disk that may hang. None if it fails, or takes longer."""
    results: list[Result] = []
    try:
        Thread(lambda: results.append(function())).join(timeout_s)
    except RuntimeError:  # No thread can be started, as while the interpreter exits.
        with suppress_and_log("a call failed"):
            return function()
    return results[0] if results else None


os.register_at_fork(after_in_child=Thread.running.clear)
