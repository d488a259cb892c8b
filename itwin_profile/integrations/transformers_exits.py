"""Notices that a call of Hugging Face's `Trainer` has raised, for which it has no hook."""

import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

from itwin_profile.common.threads import Event, Lock, Thread, stack_of, thread_id

_ENTRY_POINTS = ("train", "evaluate", "predict")
_CHECK_PERIOD_S = 0.25
_uncleared: list["ExitWatcher"] = []


def clear_up_after_exceptions() -> None:
    """Call it before measuring: a script that catches an exception may be back at once, with another trainer."""
    for watcher in [each for each in _uncleared if each.was_left_by_this_thread()]:
        watcher.cancel()
        watcher.clear_up()


class ExitWatcher:
    """Watches for the end of the trainer's call. Make it in a hook, and `cancel` it when that call ends well.

    Otherwise `on_exit` is called soon, from any thread, and `clear_up` when the training thread is back.
    """

    def __init__(self, on_exit: Callable[[], None], clear_up: Callable[[], None]) -> None:
        self._on_exit, self.clear_up, self._thread_id = on_exit, clear_up, thread_id()
        self._lock, self._is_over = Lock(), Event()
        self._at_exit = Finalize(None, self._fire, exitpriority=30)  # Before the monitor's, which sees no failure.
        self._trainer: Callable[[], Any] = lambda: None
        entries = (frame for frame in stack_of(self._thread_id) if frame.f_code.co_name in _ENTRY_POINTS)
        if (entry := next((frame for frame in entries if "self" in frame.f_locals), None)) is not None:
            # Not the frame itself, which would keep the failed call's tensors alive.
            self._code, self._trainer = entry.f_code, weakref.ref(entry.f_locals["self"])
            _uncleared.append(self)
            Thread(self._run)

    @property
    def trainer(self) -> Any:
        """The trainer whose call it is, or None."""
        return self._trainer()

    def cancel(self) -> None:
        """Also waits for an `on_exit` that has begun."""
        with self._lock:
            self._is_over.set()
        self._at_exit.cancel()
        if self in _uncleared:
            _uncleared.remove(self)

    def was_left_by_this_thread(self) -> bool:
        if thread_id() != self._thread_id:
            return False
        trainers = [frame.f_locals.get("self") for frame in stack_of(self._thread_id) if frame.f_code is self._code]
        return self._is_over.is_set() or not any(trainer is self._trainer() for trainer in trainers)

    def _run(self) -> None:
        while not self._is_over.wait(_CHECK_PERIOD_S):
            if not any(frame.f_code is self._code for frame in stack_of(self._thread_id)):
                self._fire()

    def _fire(self) -> None:
        with self._lock:
            if not self._is_over.is_set():
                self._is_over.set()
                self._on_exit()
