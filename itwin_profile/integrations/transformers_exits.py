"""Notices that a call of Hugging Face's `Trainer` has raised, for which it has no hook."""

import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from types import CodeType

_ENTRY_POINTS = ("train", "evaluate", "predict")
_CHECK_PERIOD_S = 0.25


class ExitWatcher:
    """Make it in a hook. It calls `on_exit` if the trainer's method, or the process, ends before `cancel`."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self._on_exit, self._thread_id = on_exit, threading.get_ident()
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._at_exit = Finalize(None, self._fire, exitpriority=30)  # Before the monitor's, which sees no failure.
        # The code and not the frame, which would keep the failed call's tensors alive.
        if entry := next((code for code in self._running_code() if code.co_name in _ENTRY_POINTS), None):
            threading.Thread(target=self._run, args=[entry], name="itwin-profile-exits", daemon=True).start()

    def cancel(self) -> None:
        """Also waits for an `on_exit` that has begun."""
        with self._lock:
            self._is_over.set()
        self._at_exit.cancel()

    def _run(self, entry: CodeType) -> None:
        while not self._is_over.wait(_CHECK_PERIOD_S):
            if not any(code is entry for code in self._running_code()):
                self._fire()

    def _fire(self) -> None:
        with self._lock:
            if not self._is_over.is_set():
                self._is_over.set()
                self._on_exit()

    def _running_code(self) -> list[CodeType]:
        innermost = sys._current_frames().get(self._thread_id)
        return [frame.f_code for frame, _ in traceback.walk_stack(innermost)] if innermost else []
