"""Lets a process that Slurm terminates live until its job has a status and a total.

Slurm kills all that is left of a step, the sampler included, as soon as the task has exited.
"""

import faulthandler
import os
import re
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from itwin_profile import hooks
from itwin_profile.common.descriptors import move_high
from itwin_profile.common.exiting import ExitStage, at_exit
from itwin_profile.common.threads import Event, Thread, call_within, sleep, unpatched

MAX_DELAY_S = 20.0  # Slurm's own limit, KillWait, is 30 s by default.
_is_held = False
_forking = threading.local()  # `must_unblock` while this thread forks


def hold_sigterm(before_dying: Callable[[], None]) -> None:
    """Does nothing outside Slurm, or for a script that handles the signal itself and so decides when it ends."""
    global _is_held
    if _is_held or "SLURM_JOB_ID" not in os.environ or "sigterm" in hooks.disabled or _is_handled():
        return
    arrivals, dump = map(move_high, os.pipe())
    has_arrived = Event()

    def wait_and_die() -> None:
        unpatched("os", "read")(arrivals, 1)
        has_arrived.set()
        call_within(MAX_DELAY_S, before_dying)
        faulthandler.unregister(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)

    Thread(wait_and_die)
    # This handler is in C, so it runs even inside a collective. The script does not see it, and its own replaces it.
    faulthandler.register(signal.SIGTERM, dump, all_threads=False)
    at_exit(ExitStage.AWAIT_SIGTERM, lambda: sleep(MAX_DELAY_S + 1) if has_arrived.is_set() else None)
    _is_held = True


def _is_handled() -> bool:
    """The kernel also knows of a handler in C, such as `faulthandler`'s, which `signal.getsignal` does not show."""
    masks = re.findall(r"^Sig(?:Cgt|Ign):\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE)
    is_handled_in_c = any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
    return is_handled_in_c or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL


def _block_for_fork() -> None:
    """A child has our handler and our pipe until `_release_in_child`. A SIGTERM for it must wait until then."""
    _forking.must_unblock = False
    if _is_held:
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _forking.must_unblock = signal.SIGTERM not in blocked_before


def _unblock_after_fork() -> None:
    if _forking.must_unblock:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _release_in_child() -> None:
    global _is_held
    if _is_held and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)
    _is_held = False
    _unblock_after_fork()


os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock_after_fork, after_in_child=_release_in_child)
