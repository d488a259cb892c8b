"""The sampler's body: measure until the stop flag is set, then deliver the rest.

Training waits for the first reading, so whatever that does not need is imported after it.
"""

import time
from typing import Any

from itwin_profile.messages import COLLECTOR, Attach, Begin, Heartbeat, Ready, Relayed, Update
from itwin_profile.notices import Once
from itwin_profile.sampler.link import TrainerLink
from itwin_profile.sampler.measurement import Measurement
from itwin_profile.settings import Settings
from itwin_profile.stop_flag import StopFlag

_PARENT_CHECK_S = 1.0
_TIME_TO_REPORT_S = 0.4  # of flush_timeout, kept for saying what was not delivered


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
    if link is None:
        from itwin_profile.sampler.standalone import measure_parent

        checked = Settings.resolve({"probing_interval": probing_interval, "warmup_time": warmup_time, **settings})
        measure_parent(stop_flag, local_rank, global_rank, logger, (run_id, parent_run_id), checked)
        return
    measurement = Measurement(link.assignment, Once(link.notify))
    if begin := _wait_for_training(measurement, link):
        _follow_trainer(stop_flag, link, measurement, begin)


def _wait_for_training(measurement: Measurement, link: TrainerLink) -> Begin | None:
    """None if the trainer dies first."""
    if (begin := link.assignment.resumes) is None:
        # The trainer may begin without us, if the driver hangs.
        while not measurement.fleet.is_ready.wait(0.05) and not (begin := link.receive(0)) and not link.is_trainer_gone:
            pass
    link.send(Ready(link.stop_flag_address))
    while begin is None and not link.is_trainer_gone:
        begin = link.receive(_PARENT_CHECK_S)
    return begin


def _follow_trainer(stop_flag: StopFlag, link: TrainerLink, measurement: Measurement, begin: Begin) -> None:
    from itwin_profile.loggers.mlflow_client import configure_own_process
    from itwin_profile.loggers.mlflow_target import MLflowTarget
    from itwin_profile.sampler.closing import conclude, tell_to_sync
    from itwin_profile.sampler.dispatch import Dispatch

    settings = link.assignment.settings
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
                link.send(Heartbeat(measurement.fleet.driver_silent_s, False, measurement.wants_dense_samples))
        if last is None and not link.assignment.ended_at:
            due = measurement.advance()

    if last and last.outcome:
        link.send(conclude(measurement, dispatch, last.at, last.outcome, settings.flush_timeout - _TIME_TO_REPORT_S))
    else:
        done = conclude(measurement, dispatch, time.monotonic(), "killed", settings.flush_timeout, 0.0)
        tell_to_sync(done, link.notify)
