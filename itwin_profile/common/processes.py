"""Starts helper processes in a fresh interpreter.

multiprocessing's own start methods either fork the trainer, with its CUDA context and its locks, or
import the user's script again. They also leave resource trackers running.
"""

import _socket
import gc
import itertools
import math
import os
import pickle
import select
import signal
import socket
import struct
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from multiprocessing import context, current_process
from multiprocessing import process as process_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import spawnv_passfds
from typing import Any, cast

from itwin_profile.common.descriptors import move_high
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.threads import Lock, RLock, sleep, unpatched

# The parent's sys.path comes first, so that the child can import what the parent could. The child's own follows,
# since a parent that is still in a .pth file has not got the user's and the system's packages yet.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); import os, pickle; "
    "os.dup2(int(sys.argv[1]), 0); os.close(int(sys.argv[1])); work = open(0, 'rb', closefd=False); "
    "sys.path[:] = dict.fromkeys(pickle.load(work) + sys.path); sys.exit(pickle.load(work)._bootstrap())"
)
_SOCKET_TIMEOUT = struct.pack("ll", 5, 0)
_MAX_POLL_MS = 2**31 - 1  # the system's limit, 24 days
_start_lock = Lock()
_waitpid = unpatched("os", "waitpid")
_poll = unpatched("select", "poll")
HELPER_PREFIX = "itwin-profile-"  # of a helper's name, which is the last word of its command line
_released: list["FreshProcess"] = []


def helper_search_path() -> list[str]:
    """The parent's `sys.path`, in an order in which a user's `statistics.py` hides no library."""
    stdlib = sysconfig.get_path("stdlib")

    def order(folder: str) -> int:
        return 0 if folder.startswith(stdlib) and "-packages" not in folder else 2 if folder in users else 1

    users = {"", *sys.path[:1]} - set(os.environ.get("PYTHONPATH", "-").split(os.pathsep))
    return sorted((folder for folder in sys.path if isinstance(folder, str)), key=order)


def _without_debugger() -> AbstractContextManager[object]:
    """debugpy and PyCharm would start themselves in each new Python, and wait there for the editor."""
    return getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", nullcontext)()


class _Launcher:
    """The part of multiprocessing's `Popen` protocol that a `Process` uses."""

    def __init__(self, process: "FreshProcess") -> None:
        context.set_spawning_popen(cast(Any, self))  # Allows the process's authentication key to be pickled.
        try:
            work = pickle.dumps(helper_search_path()) + pickle.dumps(process)
        finally:
            context.set_spawning_popen(None)
        self.returncode: int | None = None
        self.sentinel = -1  # Only `multiprocessing.connection.wait` would use one.
        work_in, work_out = os.pipe()  # The work goes through a pipe because it may hold a password.
        with suppress(BrokenPipeError), open(work_out, "wb") as pipe:
            try:
                command = [sys.executable, "-c", _BOOTSTRAP, str(work_in), process.name]
                # Not `subprocess`, which gevent replaces with one that works on the main thread alone.
                with _without_debugger():
                    self.pid = spawnv_passfds(
                        os.fsencode(sys.executable), command, [work_in, *process.shared_descriptors]
                    )
            finally:
                os.close(work_in)
            pipe.write(work)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        try:
            if self.returncode is None and (ended := _waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:  # The program has reaped it, or ignores SIGCHLD.
            self.returncode = 0
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        began_at = time.monotonic()
        while self.poll() is None:
            waited_s = time.monotonic() - began_at
            if timeout is not None and waited_s >= timeout:
                break
            sleep(min(0.001 + waited_s / 20, 0.05))
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    terminate = kill  # The sampler ignores SIGTERM, and multiprocessing waits without limit after sending it.

    def close(self) -> None:
        pass


class FreshProcess(BaseProcess):
    """A daemon `multiprocessing` process that inherits no memory, and may be started by another daemon.

    The program does not find it among `active_children()`, and its own processes are numbered as without it.
    """

    _start_method = None
    _Popen = _Launcher

    def __init__(self, name: str, target: Callable[..., None], args: Sequence[Any], share: Sequence[int] = ()) -> None:
        with _start_lock:
            counter, vars(process_module)["_process_counter"] = (
                vars(process_module)["_process_counter"],
                itertools.count(),
            )
            try:
                super().__init__(name=HELPER_PREFIX + name, target=target, args=args, daemon=True)
            finally:
                vars(process_module)["_process_counter"] = counter
        self.shared_descriptors = list(share)

    def start(self) -> None:
        # Daemons, such as Dask workers, may not have children lest these outlive them. Ours watch their parent.
        config = current_process()._config  # type: ignore[attr-defined]
        with _start_lock:
            was_daemon = config.pop("daemon", False)
            try:
                super().start()
                vars(process_module)["_children"].discard(self)
            finally:
                if was_daemon:
                    config["daemon"] = True

    def end(self, grace_s: float = 0.0) -> None:
        """Give it `grace_s` to exit, then kill it. A process stuck in the kernel is left behind."""
        with suppress(ValueError):  # It has been ended already.
            self.join(grace_s)
            if self.is_alive():
                self.kill()
                self.join(0.5)
            self.close()


class ConnectedProcess:
    """Runs `target(descriptor, *args)`. `send` and `receive` raise OSError or EOFError if it is dead or frozen."""

    def __init__(self, name: str, target: Callable[..., None], *args: Any) -> None:
        self._ending = RLock()
        ours, theirs = _socket.socketpair()  # Green threads replace `socket`'s with a pair that cannot block.
        with closing(ours), closing(theirs):
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, _SOCKET_TIMEOUT)
            self._process = FreshProcess(name, target, (theirs.fileno(), *args), [theirs.fileno()])
            self._process.start()
            self._connection = Connection(move_high(ours.detach()))
            self.pid = cast(int, self._process.pid)

    def send(self, message: object) -> None:
        self._connection.send(message)

    def receive(self, timeout_s: float) -> Any:
        """The next message, or None."""
        return self._connection.recv() if is_readable(self._connection, timeout_s) else None

    def end(self, grace_s: float = 0.0) -> None:
        """Safe from any thread: it unblocks the one that is using the connection."""
        with self._ending:  # Two threads that closed it at once could close a descriptor that is the user's by then.
            self._process.end(grace_s)

    def close(self, grace_s: float = 0.0) -> None:
        self.end(grace_s)
        with suppress(OSError):  # The program has closed it.
            self._connection.close()

    def release(self) -> None:
        """Let it finish by itself, even after this process has gone."""
        with self._ending:
            with suppress(OSError):
                self._connection.close()
            for process in [process for process in _released if not process.is_alive()]:
                _released.remove(process)
                process.end()
            _released.append(self._process)


def is_readable(connection: Connection, timeout_s: float) -> bool:
    """`Connection.poll`, at a fraction of its cost."""
    poller = _poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(min(1e3 * timeout_s, _MAX_POLL_MS)))


def follow_parent(parent_pid: int) -> None:
    """Exit when the parent has gone. A pipe cannot tell: the parent's forked children keep it open."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A thread of ours, which blocks all, may have started this process.

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        exit_now(1)

    threading.Thread(target=watch, daemon=True).start()


def collect_rarely() -> None:
    """For a process of our own. Collections take a third of mlflow's import, and 0.1 s each once it is loaded."""
    gc.set_threshold(20_000)


def exit_now(code: int = 0) -> None:
    """Leave without waiting for threads that a driver or a logger may hold for ever."""
    for stream in (sys.stdout, sys.stderr):
        with suppress_and_log("cannot flush the output"):
            stream.flush()
    os._exit(code)


def update_environment(values: Mapping[str, str | None]) -> None:
    """Set each variable, or unset it where its value is None."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_running(pid: int, since: float = math.inf) -> bool:
    """Whether a process runs, and is the one that did at the Unix time `since`."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return bool(process.status() != psutil.STATUS_ZOMBIE and process.create_time() < since + 2)
    return False


os.register_at_fork(after_in_child=_released.clear)
