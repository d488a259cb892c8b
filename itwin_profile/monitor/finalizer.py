"""Runs the finalizing of this process's jobs in a process of its own, which can be given a time limit."""

import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple

from itwin_profile.common.log import log_error, warn
from itwin_profile.common.processes import ConnectedProcess, exit_now, follow_parent
from itwin_profile.common.redaction import describe
from itwin_profile.common.threads import Event, RLock, Thread
from itwin_profile.delivery.worker import INCOMPLETE, sync_notice
from itwin_profile.loggers.mlflow.client import configure_own_process
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.writer import record_end

_LACKS_ARTIFACTS = "MLflow has the totals, but not every artifact"
_IDLE_DELAY_S = 30.0  # In a notebook, interpreter exit is hours away.


class PendingJob(NamedTuple):
    """A rank's part of a job that has not been finalized."""

    folder: Path
    rank: int
    tracking_uri: str
    timeout_s: float
    unended: dict[str, str]  # the outcome of each call whose end is not in the recording


_lock = RLock()
_pending: dict[tuple[Path, int], PendingJob] = {}
_postponed = Event()
_hooked_pid = 0


def finalize_later(job: PendingJob) -> None:
    """Queue a job, for `finalize`, for a quiet moment, or for interpreter exit."""
    global _postponed, _hooked_pid
    earlier = _pending.get((job.folder, job.rank), job)
    _pending[job.folder, job.rank] = job._replace(unended={**earlier.unended, **job.unended})
    if _hooked_pid != os.getpid():
        # Unlike atexit, this also runs in multiprocessing's children, and before it ends their daemons.
        _hooked_pid = os.getpid()
        Finalize(None, finalize, exitpriority=10)
    postpone()
    _postponed = postponed = Event()

    def finalize_when_quiet() -> None:
        if not postponed.wait(_IDLE_DELAY_S):
            finalize()

    with suppress(RuntimeError):  # The interpreter is exiting.
        Thread(finalize_when_quiet)


def postpone() -> None:
    """A new call has begun, which may add to the same job."""
    _postponed.set()


def finalize(job_folder: Path | None = None) -> None:
    """Finalize one job, or all that are queued, within one time limit."""
    with _lock:
        jobs = [_pending.pop(key) for key in list(_pending) if job_folder in (None, key[0])]
        unfinished = {job.folder: INCOMPLETE for job in jobs}
        with suppress(OSError, EOFError, RuntimeError):  # It has ended, or cannot start.
            if jobs:
                _follow(jobs, unfinished)
        for folder, state in unfinished.items():
            warn(sync_notice(state, folder))


def _follow(jobs: list[PendingJob], unfinished: dict[Path, str]) -> None:
    deadline = time.monotonic() + max(job.timeout_s for job in jobs)
    process = ConnectedProcess("finalizer", _main, jobs, os.getpid())
    try:
        while unfinished and (message := process.receive(max(deadline - time.monotonic(), 0))) is not None:
            if isinstance(message, str):
                warn(message)
            elif message[1] is None:
                unfinished.pop(message[0], None)
            else:
                unfinished[message[0]] = message[1]
    finally:
        process.close()


def _main(descriptor: int, jobs: list[PendingJob], parent_pid: int) -> None:
    """In the finalizer process. It sends warnings, and for each job's folder what MLflow still lacks."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    follow_parent(parent_pid)
    from itwin_profile.delivery.finalize import JobFinalizer

    send, finalizers = Connection(descriptor).send, []
    for job in jobs:  # Every job's totals come before any job's report.
        configure_own_process(job.tracking_uri)
        try:
            for call_id, outcome in job.unended.items():
                record_end(StreamFiles(rank_folder(job.folder, job.rank), call_id), outcome)
            (finalizer := JobFinalizer(job.folder, job.rank, job.tracking_uri, send)).deliver_totals()
        except Exception as error:
            log_error("cannot finalize the job", error)
            send((job.folder, f"{INCOMPLETE} ({describe(error)})"))
        else:
            finalizers.append((job, finalizer))
            send((job.folder, _LACKS_ARTIFACTS))
    for job, finalizer in finalizers:
        configure_own_process(job.tracking_uri)
        send((job.folder, None if finalizer.deliver_artifacts() else _LACKS_ARTIFACTS))
    exit_now()


def _forget_after_fork() -> None:
    global _lock
    _lock = RLock()
    _pending.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
