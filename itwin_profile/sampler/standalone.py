"""The sampler in a caller's own process, where the stop flag is all that it hears of the trainer."""

import os
import time
from dataclasses import replace
from typing import Any

from itwin_profile.backends.registry import check_backend
from itwin_profile.delivery.routing import route
from itwin_profile.jobs import identify_job
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.messages import Assignment, Begin
from itwin_profile.notices import Once
from itwin_profile.ranks import discover_rank
from itwin_profile.recording.layout import new_id
from itwin_profile.sampler.closing import conclude, tell_to_sync
from itwin_profile.sampler.dispatch import Dispatch
from itwin_profile.sampler.measurement import Measurement
from itwin_profile.settings import Settings
from itwin_profile.stop_flag import StopFlag

_FLAG_CHECK_S = 0.05


def measure_parent(
    stop_flag: StopFlag,
    local_rank: int,
    global_rank: int,
    logger: Any,
    run_ids: tuple[str | None, str | None],
    settings: Settings,
) -> None:
    check_backend(settings)
    found = discover_rank()
    rank = replace(
        found, local_rank=local_rank, global_rank=global_rank, world_size=max(found.world_size, global_rank + 1)
    )
    target, others = route(logger, rank, *run_ids)
    job = identify_job(settings, rank, target.job_run_id(rank) if target else None)
    assignment = Assignment(settings, rank, job, new_id(), os.getppid(), rank.strategy)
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
    done = conclude(measurement, dispatch, time.monotonic(), outcome, settings.flush_timeout, settings.finish_timeout)
    tell_to_sync(done, notify)
