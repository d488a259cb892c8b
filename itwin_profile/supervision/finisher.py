"""Runs a job's slow finishing (uploads, totals, the report) in a process that can be given a time limit."""

import os
import signal
import threading
from dataclasses import dataclass
from multiprocessing.util import Finalize
from pathlib import Path

from itwin_profile.children import FreshProcess, exit_now, follow_parent
from itwin_profile.delivery.routing import sync_command
from itwin_profile.loggers.mlflow_client import configure_own_process
from itwin_profile.notices import say

# In a notebook, interpreter exit is hours away.
_UNCLAIMED_AFTER_S = 30.0


@dataclass
class _Pending:
    tracking_uri: str
    timeout_s: float
    has_told_to_sync: bool


_lock = threading.RLock()
_pending: dict[tuple[Path, int], _Pending] = {}
_timer: threading.Timer | None = None
_hooked_pid = 0


def finish_later(job_folder: Path, rank: int, tracking_uri: str, timeout_s: float, has_told_to_sync: bool) -> None:
    """Queue a rank's finishing, for `finish`, for a quiet moment, or for interpreter exit."""
    global _timer, _hooked_pid
    _pending[job_folder, rank] = _Pending(tracking_uri, timeout_s, has_told_to_sync)
    if _hooked_pid != os.getpid():
        # Unlike atexit, this also runs in multiprocessing's children, and before it ends their daemons.
        _hooked_pid = os.getpid()
        Finalize(None, finish, exitpriority=10)
    postpone()
    _timer = threading.Timer(_UNCLAIMED_AFTER_S, finish)
    _timer.daemon = True
    try:
        _timer.start()
    except RuntimeError:  # The interpreter is exiting.
        _timer = None


def postpone() -> None:
    """A new call has begun, which may add to the same job."""
    if _timer is not None:
        _timer.cancel()


def finish(job_folder: Path | None = None) -> None:
    """Finish one job, or all that are queued."""
    with _lock:
        for key in [key for key in list(_pending) if job_folder in (None, key[0])]:
            _run(*key, _pending.pop(key))


def _run(job_folder: Path, rank: int, pending: _Pending) -> None:
    arguments = (job_folder, rank, pending.tracking_uri, os.getpid())
    process, exit_code = FreshProcess("itwin-profile-finisher", _main, arguments), None
    try:
        process.start()
    except (OSError, RuntimeError):
        pass
    else:
        try:
            process.join(pending.timeout_s)
            exit_code = process.exitcode
        finally:
            process.end()
    if exit_code != 0 and not pending.has_told_to_sync:
        say(f"the job's totals are not in MLflow yet; to deliver them: {sync_command(job_folder)}")


def _main(job_folder: Path, rank: int, tracking_uri: str, parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    follow_parent(parent_pid)

    from itwin_profile.delivery.finishing import finish_rank

    configure_own_process(tracking_uri)
    exit_now(0 if finish_rank(job_folder, rank, tracking_uri, say) else 1)


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _pending.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
