"""Runs the user's function on a thread that can be told to stop."""

import contextvars
import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
from distributed.utils import thread_state  # type: ignore[attr-defined]

from itwin_profile.common.threads import stack_of
from itwin_profile.integrations.dask.failures import RankFailure
from itwin_profile.monitor import GPUMonitor

_REPEAT_AFTER_S = 5.0  # An exception that lands in a finaliser, or in a bare `except`, is lost.


class RankStopped(BaseException):
    """Raised inside a rank when its job is over. Like KeyboardInterrupt, it passes `except Exception`."""


class RankThread(threading.Thread):
    """Starts `monitor`, which samples the stack of the thread that starts it, but leaves it to be stopped."""

    def __init__(self, call: Callable[[], Any], monitor: GPUMonitor) -> None:
        super().__init__(name="itwin-profile-rank", daemon=True)
        self._call, self._monitor = call, monitor
        # With these, `get_worker` and `worker_client` work here as they do in a task.
        self._task_state = {name: getattr(thread_state, name) for name in ("execution_state", "key")}
        self._task_context = contextvars.copy_context()
        self._is_in_call = False
        self._interrupt_due = 0.0
        self.pickled_result: bytes | None = None
        self.failure: RankFailure | None = None

    def run(self) -> None:
        vars(thread_state).update(self._task_state)
        with suppress(RankStopped):
            try:
                self._monitor.start()
                self.pickled_result = _pickle_result(self._make_call())
            except BaseException as error:
                self.failure = RankFailure.of(error)

    def interrupt(self) -> None:
        """Raise `RankStopped` at the thread's next line of Python. Call this until the thread has ended."""
        if self._is_in_call and time.monotonic() >= self._interrupt_due and not self._is_importing():
            self._interrupt_due = time.monotonic() + _REPEAT_AFTER_S
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(RankStopped))

    def _make_call(self) -> Any:
        self._is_in_call = True
        try:
            return self._task_context.run(self._call)
        except SystemExit as request:
            if request.code:
                raise
            return None
        finally:
            self._is_in_call = False

    def _is_importing(self) -> bool:
        """A module that is left half imported would break the worker's later jobs."""
        return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in stack_of(self.ident or 0))


def _pickle_result(result: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        raise TypeError(f"what func returned cannot be pickled for the caller: {error}") from error
