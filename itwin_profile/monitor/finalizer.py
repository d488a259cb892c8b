"""Finalizes this process's jobs and prints their result, in a process of its own that can be given a time limit."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from itwin_profile.common.exiting import ExitStage, at_exit
from itwin_profile.common.log import log_error, suppress_and_log, suppress_and_warn, warn, warn_wrapped
from itwin_profile.common.paths import own_command
from itwin_profile.common.processes import collect_rarely, exit_now, follow_parent
from itwin_profile.common.redaction import describe
from itwin_profile.common.threads import Event, RLock, Thread
from itwin_profile.delivery.pending import PendingJob, Plan, plan
from itwin_profile.delivery.worker import INCOMPLETE, sync_notice
from itwin_profile.loggers.mlflow.client import configure_helper_process, tracker_variables
from itwin_profile.monitor.helper_process import HelperProcess
from itwin_profile.monitor.sampler_handle import end_waiting_samplers
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.writer import record_end

if TYPE_CHECKING:
    from itwin_profile.delivery.finalize import JobFinalizer

_LACKS_ARTIFACTS = "MLflow has the totals, but not every artifact"
_IDLE_DELAY_S = 30.0  # In a notebook, interpreter exit is hours away.


class _Result(NamedTuple):
    """The closing lines. Commands and addresses are never wrapped."""

    sentences: list[str]
    next_steps: list[str]


_lock = RLock()
_pending: dict[Path, PendingJob] = {}
_postponed = Event()


def finalize_later(job: PendingJob) -> None:
    """Queue a job, for `finalize`, for a quiet moment, or for interpreter exit."""
    global _postponed
    _pending[job.folder] = job.merged_with(_pending.get(job.folder, job))
    at_exit(ExitStage.FINALIZE, finalize)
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
        jobs = [_pending.pop(folder) for folder in list(_pending) if job_folder in (None, folder)]
        if not _pending:
            end_waiting_samplers()
        unfinished = {job.folder: INCOMPLETE for job in jobs if job.tracking_uri}
        with suppress(OSError, EOFError, RuntimeError):  # It has ended, or cannot start.
            if jobs:
                _follow(jobs, unfinished)
        for folder, state in unfinished.items():
            warn(sync_notice(state, folder))


def _follow(jobs: list[PendingJob], unfinished: dict[Path, str]) -> None:
    deadline = time.monotonic() + max(job.timeout_s for job in jobs)
    process = HelperProcess("finalizer", _main, jobs, tracker_variables(), os.getpid())
    try:
        while (message := process.receive(max(deadline - time.monotonic(), 0))) is not None:
            if isinstance(message, str):
                warn(message)
            elif isinstance(message, _Result):
                for sentence in message.sentences:
                    warn_wrapped(sentence)
                for line in message.next_steps:
                    warn(line)
            elif message[1] is None:
                unfinished.pop(message[0], None)
            else:
                unfinished[message[0]] = message[1]
    finally:
        process.close()


def _main(descriptor: int, jobs: list[PendingJob], variables: dict[str, str], parent_pid: int) -> None:
    """In the finalizer process. It sends warnings, and for each job's folder what MLflow still lacks."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    follow_parent(parent_pid)
    collect_rarely()
    os.environ.update(variables)
    send = Connection(descriptor).send
    plans, finalizers = {}, {}
    for job in jobs:  # Every job's totals come before any job's report.
        try:
            for (rank, call_id), outcome in job.unended.items():
                record_end(StreamFiles(rank_folder(job.folder, rank), call_id), outcome)
            plans[job.folder] = plan(job)
            if finalizer := _deliver_totals(job, plans[job.folder], send):
                finalizers[job.folder] = finalizer
        except Exception as error:
            log_error("cannot finalize the job", error)
            if job.tracking_uri:
                send((job.folder, f"{INCOMPLETE} ({describe(error)})"))

    printing = [job.folder for job in jobs if job.prints_result and job.folder in plans]
    printing = [folder for folder in printing if plans[folder].has_last_word]
    delivered = finalizers.get(printing[-1]) if printing else None
    # An artifact store may hang, so the result waits for it only where that has the other ranks' recordings.
    if is_early := delivered is None or (delivered.summary is not None and not delivered.missing_ranks):
        _send_result(send, printing, delivered)
    for folder, finalizer in finalizers.items():
        configure_helper_process(finalizer.tracking_uri)
        send((folder, None if finalizer.deliver_artifacts() else _LACKS_ARTIFACTS))
    if not is_early:
        _send_result(send, printing, delivered)
    for job in jobs:
        if job.loggers:
            _give_totals_to_loggers(job, send)
    exit_now()


def _give_totals_to_loggers(job: PendingJob, send: Callable[[object], None]) -> None:
    from itwin_profile.delivery.logger_totals import give_totals

    with suppress_and_warn("the loggers do not get the job's totals", send):
        give_totals(job.folder, job.loggers, send)


def _deliver_totals(job: PendingJob, planned: Plan, send: Callable[[object], None]) -> "JobFinalizer | None":
    from itwin_profile.delivery.finalize import JobFinalizer

    if planned.tracking_uri is None:
        send((job.folder, planned.reason_to_only_record if planned.has_last_word else None))
        return None
    configure_helper_process(planned.tracking_uri)
    finalizer = JobFinalizer(job.folder, job.ranks, planned.tracking_uri, send, writes_totals=planned.has_last_word)
    finalizer.deliver_totals()
    send((job.folder, _LACKS_ARTIFACTS))
    return finalizer


def _send_result(send: Callable[[_Result], None], folders: list[Path], delivered: "JobFinalizer | None") -> None:
    """Of the last job alone, since a sweep may have hundreds."""
    from itwin_profile.delivery.closing import next_steps, result_lines

    for folder in folders[-1:]:
        with suppress_and_log("cannot summarize the job"):
            steps = next_steps(folder, delivered)
            if folders[1:]:
                steps.append(f"That was the last of {len(folders)} jobs: {own_command('list', folder.parent)}")
            send(_Result(result_lines(folder, delivered), steps))


def _forget_after_fork() -> None:
    global _lock
    _lock = RLock()
    _pending.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
