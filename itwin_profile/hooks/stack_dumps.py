"""Lets the sampler have all threads' stacks while native code holds the interpreter lock.

`faulthandler` writes them from a handler in C. Its signal is sent to our own thread alone, so none of the program's
system calls is interrupted.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from itwin_profile import hooks
from itwin_profile.common.descriptors import move_high
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.threads import Lock

DUMP_SIGNAL = signal.SIGRTMAX - 3  # Programs take real-time signals from the lowest up, and Valgrind the highest.

_is_taken = Lock()


class DumpAddress(NamedTuple):
    """The thread to send `DUMP_SIGNAL` to, and the descriptor of the file that then has the stacks."""

    native_thread_id: int
    descriptor: int


@contextmanager
def dumps_on_request() -> Iterator[DumpAddress | None]:
    """On the thread that is to take the signal. None if the program uses that, or another monitor has it."""
    address = None
    with ExitStack() as undo:
        if "stack_dumps" not in hooks.disabled and _is_taken.acquire(blocking=False):
            undo.callback(_is_taken.release)
            with suppress_and_log("cannot offer stack dumps"):
                if signal.getsignal(DUMP_SIGNAL) is signal.SIG_DFL:
                    address = _register(undo)
        yield address


def _register(undo: ExitStack) -> DumpAddress:
    descriptor = move_high(os.memfd_create("itwin-profile-stacks"))
    undo.callback(_close, descriptor)
    faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)
    undo.callback(faulthandler.unregister, DUMP_SIGNAL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_SIGNAL])
    undo.callback(signal.pthread_sigmask, signal.SIG_BLOCK, [DUMP_SIGNAL])  # A late signal must not end the process.
    return DumpAddress(threading.get_native_id(), descriptor)


def _close(descriptor: int) -> None:
    with suppress_and_log("the program has closed our file of stacks"):
        os.close(descriptor)


def _forget_after_fork() -> None:
    global _is_taken
    if _is_taken.locked():
        faulthandler.unregister(DUMP_SIGNAL)
    _is_taken = Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
