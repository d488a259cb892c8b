"""The sampler's body: measure until the stop flag is set, then deliver the rest."""

import os
import time
from dataclasses import replace
from typing import Any, Protocol

from itwin_profile.backends.registry import check_backend
from itwin_profile.delivery.routing import route, sync_command
from itwin_profile.jobs import identify_job
from itwin_profile.loggers.mlflow_client import configure_own_process
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.messages import (
    COLLECTOR,
    TRACKER,
    Assignment,
    Attach,
    Begin,
    Done,
    Heartbeat,
    Ready,
    Relayed,
    Update,
)
from itwin_profile.notices import Once
from itwin_profile.ranks import discover_rank
from itwin_profile.recording.layout import new_id
from itwin_profile.sampler.dispatch import Dispatch
from itwin_profile.sampler.link import TrainerLink
from itwin_profile.sampler.measurement import Measurement
from itwin_profile.settings import Settings

_PARENT_CHECK_S = 0.5
_FLAG_CHECK_S = 0.05
_TIME_TO_REPORT_S = 0.4  # of flush_timeout, kept for saying what was not delivered


class StopFlag(Protocol):
    value: Any


def profile_gpu_utilization(
    stop_flag: StopFlag,
    local_rank: int,
    global_rank: int,
    logger: Any,
    run_id: str | None = None,
    parent_run_id: str | None = None,
    probing_interval: float = 2,
    warmup_time: float = 5,
    *,
    link: TrainerLink | None = None,
    **settings: Any,
) -> None:
    """Measure the parent process's GPU until `stop_flag.value` is true, or the parent is gone.

    It can be the target of your own `Process`. `GPUMonitor` runs it with a `link`, over which the
    settings, loggers and phases then come.
    """
    if link is not None:
        _follow_trainer(stop_flag, link)
        return
    checked = Settings.resolve({"probing_interval": probing_interval, "warmup_time": warmup_time, **settings})
    check_backend(checked)
    found = discover_rank()
    rank = replace(
        found, local_rank=local_rank, global_rank=global_rank, world_size=max(found.world_size, global_rank + 1)
    )
    target, others = route(logger, rank, run_id, parent_run_id)
    job = identify_job(checked, rank, target.job_run_id(rank) if target else None)
    assignment = Assignment(checked, rank, job, new_id(), os.getppid(), rank.strategy)
    _follow_flag(stop_flag, assignment, target, others)


def _follow_flag(stop_flag: StopFlag, assignment: Assignment, target: MLflowTarget | None, others: list[Any]) -> None:
    settings, notify = assignment.settings, Once()
    measurement = Measurement(assignment, notify)
    measurement.fleet.is_ready.wait(settings.start_timeout)
    start = measurement.begin(Begin(time.monotonic(), time.time()))
    dispatch = Dispatch(measurement.writer, start, notify, send=lambda message: None)
    if target is not None:
        dispatch.add_tracker(target)
    for logger in others:
        dispatch.add_logger(type(logger).__name__, lambda logger=logger: logger)  # type: ignore[misc]
    outcome = "killed"
    try:
        while os.getppid() == assignment.trainer_pid:
            if stop_flag.value:
                outcome = "returned"
                break
            time.sleep(min(max(measurement.advance() - time.monotonic(), 0), _FLAG_CHECK_S))
    except (EOFError, OSError, KeyboardInterrupt):  # The flag's Manager has gone, or is about to.
        pass
    done = _conclude(measurement, dispatch, time.monotonic(), outcome, settings.flush_timeout, settings.finish_timeout)
    if TRACKER in done.undelivered:
        notify(f"MLflow did not get everything; to deliver the rest: {sync_command(done.job_folder)}")


def _follow_trainer(stop_flag: StopFlag, link: TrainerLink) -> None:
    settings = link.assignment.settings
    measurement = Measurement(link.assignment, Once(link.notify))
    if (begin := link.assignment.resumes) is None:
        # The trainer may begin without us, if the driver hangs.
        while not measurement.fleet.is_ready.wait(0.05) and not (begin := link.receive(0)) and not link.is_trainer_gone:
            pass
    link.send(Ready(link.stop_flag_address))
    while begin is None:
        if link.is_trainer_gone:
            return
        begin = link.receive(_PARENT_CHECK_S)
    dispatch = Dispatch(measurement.writer, measurement.begin(begin), link.notify, link.send)

    last: Update | None = None
    due = 0.0
    while not stop_flag.value and not link.is_trainer_gone:
        message = link.receive(0.001 if last else min(max(due - time.monotonic(), 0), _PARENT_CHECK_S))
        if isinstance(message, Attach) and message.name == COLLECTOR:
            measurement.on_statistics = lambda metrics: link.send(Relayed(COLLECTOR, metrics))
        elif isinstance(message, Attach):
            if isinstance(message.destination, MLflowTarget):
                configure_own_process(message.destination.tracking_uri)
            dispatch.attach(message)
        elif isinstance(message, Update):
            measurement.observe(message)
            if message.outcome:
                last = message
                link.send(Heartbeat(0.0, has_last_update=True))
            else:
                link.send(Heartbeat(measurement.fleet.driver_silent_s))
        if last is None and not link.assignment.ended_at:
            due = measurement.advance()

    if last and last.outcome:
        link.send(_conclude(measurement, dispatch, last.at, last.outcome, settings.flush_timeout - _TIME_TO_REPORT_S))
    else:
        done = _conclude(measurement, dispatch, time.monotonic(), "killed", settings.flush_timeout, 0.0)
        if TRACKER in done.undelivered:
            link.notify(f"MLflow did not get everything; to deliver the rest: {sync_command(done.job_folder)}")


def _conclude(
    measurement: Measurement,
    dispatch: Dispatch,
    at: float,
    outcome: str,
    flush_s: float,
    finish_s: float | None = None,
) -> Done:
    """With `finish_s`, also upload and total the job, in what is left of `flush_s` and that much more."""
    measurement.end(at, outcome)
    files = measurement.writer.close()
    undelivered = dispatch.flush(outcome, at + flush_s)
    if finish_s is not None and dispatch.target and TRACKER not in undelivered:
        dispatch.finish_job(files, at + flush_s + finish_s)
    return Done(files.folder.parent, measurement.brief(), undelivered)
