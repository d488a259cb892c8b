"""Starts helper processes in a fresh interpreter.

multiprocessing's own start methods either fork the trainer, with its CUDA context and its locks, or
import the user's script again. They also leave resource trackers running.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import context, current_process
from multiprocessing.process import BaseProcess
from typing import Any, cast

# The parent's sys.path comes first, so that the child can import what the parent could.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); import pickle; "
    "sys.path[:] = pickle.load(sys.stdin.buffer); sys.exit(pickle.load(sys.stdin.buffer)._bootstrap())"
)
_start_lock = threading.Lock()


class _Launcher:
    """The part of multiprocessing's `Popen` protocol that a `Process` uses."""

    def __init__(self, process: "FreshProcess") -> None:
        context.set_spawning_popen(cast(Any, self))  # Allows the process's authentication key to be pickled.
        try:
            work = pickle.dumps(sys.path) + pickle.dumps(process)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, held_by_child = os.pipe()
        try:
            # The work goes through a pipe because it may hold a password.
            self._child = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, process.name],
                stdin=subprocess.PIPE,
                pass_fds=[held_by_child, *process.shared_descriptors],
            )
        except OSError:
            self.close()
            raise
        finally:
            os.close(held_by_child)
        self.pid = self._child.pid
        assert self._child.stdin is not None
        with suppress(BrokenPipeError), self._child.stdin as pipe:
            pipe.write(work)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self._child.poll()

    def wait(self, timeout: float | None = None) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        return self._child.returncode

    def kill(self) -> None:
        self._child.kill()

    terminate = kill  # The sampler ignores SIGTERM, and multiprocessing waits without limit after sending it.

    def close(self) -> None:
        os.close(self.sentinel)


class FreshProcess(BaseProcess):
    """A daemon `multiprocessing` process that inherits no memory, and may be started by another daemon."""

    _start_method = None
    _Popen = _Launcher

    def __init__(self, name: str, target: Callable[..., None], args: Sequence[Any], share: Sequence[int] = ()) -> None:
        super().__init__(name=name, target=target, args=args, daemon=True)
        self.shared_descriptors = list(share)

    def start(self) -> None:
        # Daemons, such as Dask workers, may not have children lest these outlive them. Ours watch their parent.
        config = current_process()._config  # type: ignore[attr-defined]
        with _start_lock:
            was_daemon = config.pop("daemon", False)
            try:
                super().start()
            finally:
                if was_daemon:
                    config["daemon"] = True

    def end(self, grace_s: float = 0.0) -> None:
        """Give it `grace_s` to exit, then kill it. A process stuck in the kernel is left behind."""
        with suppress(ValueError):  # Another thread has ended it.
            self.join(grace_s)
            if self.is_alive():
                self.kill()
                self.join(0.5)
            self.close()


def exit_now(code: int = 0) -> None:
    """Leave without waiting for threads that a driver or a logger may hold for ever."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
