"""The sampler's main loop: measure until the stop flag is set, then deliver the rest.

Training waits for the first reading, so whatever that does not need is imported after it.
"""

import functools
import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.common.log import WarnOnce, suppress_and_log, suppress_and_warn
from itwin_profile.common.processes import collect_rarely, exit_now, update_environment
from itwin_profile.recording.events import CALL, SCRIPT
from itwin_profile.sampler.channel import PARENT_CHECK_S, Channel, LocalChannel, TrainerChannel
from itwin_profile.sampler.deaths import PARENT_DEATH_SIGNAL, ParentWatch, slurm_reason
from itwin_profile.sampler.protocol import (
    Attach,
    Begin,
    Done,
    Ready,
    SamplerConfig,
    StopFlag,
    Track,
    Update,
    Variables,
    serve_stop_flag,
)

if TYPE_CHECKING:
    from itwin_profile.sampler.exports import ExportManager
    from itwin_profile.sampler.recorder import Recorder

# These come to a whole process group, or Slurm step. The trainer decides what they mean, and we follow it.
_GROUPS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_TIME_TO_REPORT_S = 0.4  # of flush_timeout, kept for saying what was not delivered


_FLAG_TIMEOUT_S = 1.0  # after the last update. A trainer with green threads cannot reach the Manager.
_TRAINER_EXIT_S = 3.0
_FATAL_WITHIN_S = 40.0  # A trainer that outlives a signal by longer has handled it.
_HUNG_DRIVER_S = 1.0  # A thread is then left in the driver, so the next call needs a new process.
_received: dict[str, float] = {}  # each of those signals that has come, with its Unix time
_parent: ParentWatch | None = None


def run_sampler(descriptor: int, config: SamplerConfig) -> None:
    """The target of the daemon process that `monitor.supervisor` starts."""
    for number in _GROUPS_SIGNALS:
        signal.signal(number, lambda number, frame: _received.setdefault(signal.Signals(number).name, time.time()))
    signal.pthread_sigmask(signal.SIG_SETMASK, [PARENT_DEATH_SIGNAL])  # All have been blocked since before we began.
    global _parent
    _parent = ParentWatch(config.trainer_pid)
    sys.setswitchinterval(0.001)  # Readings stay punctual while another thread imports mlflow.
    collect_rarely()
    stop_flag, address = serve_stop_flag()
    channel, exit_code = TrainerChannel(descriptor, config, address), 1
    inherited = dict(os.environ)
    with suppress_and_warn("the sampler failed", channel.warn):
        while True:
            rank = channel.config.rank
            # The loggers and the settings come over the channel.
            profile_gpu_utilization(stop_flag, rank.local_rank, rank.global_rank, None, link=channel)
            if not channel.wait_for_next_call():
                break
            stop_flag.value = False
            update_environment({**dict.fromkeys(os.environ), **inherited})
        exit_code = 0
    channel.close()
    exit_now(exit_code)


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
    link: Channel | None = None,
    **settings: Any,
) -> None:
    """Measure the parent process's GPU until `stop_flag.value` is true, or the parent is gone.

    It can be the target of your own `Process`. `GPUMonitor` gives it a `link`, the channel over which the
    settings, loggers and phases then come. The released default of 2 s applies only without a link.
    """
    from itwin_profile.sampler.recorder import Recorder

    settings.update(probing_interval=probing_interval, warmup_time=warmup_time)
    channel = link or LocalChannel(local_rank, global_rank, logger, (run_id, parent_run_id), settings)
    recorder = Recorder(channel.config, WarnOnce(channel.warn))  # It detects the backend, and starts reading.
    if begin := _wait_for_training(recorder, channel):
        _measure(stop_flag, channel, recorder, begin)


def _wait_for_training(recorder: "Recorder", channel: Channel) -> Begin | None:
    """None if the trainer dies first."""
    if (begin := channel.config.resumes) is None:
        # The trainer may begin without us, if the driver hangs.
        while not (recorder.devices.is_ready.wait(0.05) or (begin := channel.receive(0)) or channel.is_trainer_gone):
            pass
    channel.send(Ready(channel.stop_flag_address))
    while begin is None and not channel.is_trainer_gone:
        begin = channel.receive(PARENT_CHECK_S)
    return begin


def _measure(stop_flag: StopFlag, channel: Channel, recorder: "Recorder", begin: Begin) -> None:
    from itwin_profile.sampler.exports import ExportManager

    exports = ExportManager(recorder, recorder.begin(begin), channel)
    last: Update | None = None
    due, flag_due, outcome = 0.0, math.inf, "killed"
    with suppress(EOFError, ConnectionError, FileNotFoundError, KeyboardInterrupt):  # A caller's own Manager has gone.
        while not stop_flag.value and not channel.is_trainer_gone and time.monotonic() < flag_due:
            message = channel.receive(0.001 if last else min(max(due - time.monotonic(), 0), PARENT_CHECK_S))
            if isinstance(message, Attach | Track):
                exports.attach(message)
            elif isinstance(message, Variables):
                update_environment(message.values)
            elif isinstance(message, Update):
                recorder.observe(message)
                if message.outcome:
                    last, flag_due = message, time.monotonic() + _FLAG_TIMEOUT_S
                channel.send(recorder.heartbeat(has_last_update=bool(last)))
            if last is None and not channel.config.ended_at and time.monotonic() >= due:
                due = recorder.advance()
        outcome = "killed" if channel.is_trainer_gone else "returned"
    while last is None and isinstance(message := channel.receive(0), Attach | Track):  # The call was over at once.
        exports.attach(message)
    if last is None and channel.is_trainer_replaced:
        recorder.event_log.event("exec")
        outcome = "returned"
    outcome = str(last.outcome) if last else outcome
    # In Slurm, SIGTERM means a cancellation or a time limit, however the trainer takes it.
    if (
        last and outcome == "killed" and not channel.config.tree
    ):  # The trainer is holding that signal, which may not have reached us.
        _received.setdefault("SIGTERM", time.time())
    is_ended_by_slurm = "SLURM_JOB_ID" in os.environ and "SIGTERM" in _received
    if is_ended_by_slurm or outcome != "returned":
        _note_death(channel, recorder, is_ended_by_slurm)
    _end(channel, recorder, exports, last, "killed" if is_ended_by_slurm else outcome)


def _note_death(channel: Channel, recorder: "Recorder", is_ended_by_slurm: bool) -> None:
    died_at, name = time.time(), None
    if _parent is not None and channel.is_trainer_gone:
        died_at, name = _parent.died_at or died_at, _parent.fatal_signal()
    was_sent_to_group = False
    for received, at in list(_received.items()):
        # A scheduler's warning may have been handled. SIGKILL follows a SIGTERM that has not been obeyed.
        is_fatal = received == name or received == "SIGTERM" or (name is None and received in ("SIGINT", "SIGHUP"))
        if is_fatal and at >= died_at - _FATAL_WITHIN_S:
            died_at, name, was_sent_to_group = min(at, died_at), name or received, True
    reason = slurm_reason(asks_controller=channel.config.rank.global_rank == 0) if is_ended_by_slurm else None
    recorder.note_death(died_at, name, was_sent_to_group, reason)


def _end(channel: Channel, recorder: "Recorder", exports: "ExportManager", last: Update | None, outcome: str) -> None:
    settings, ended_at = channel.config.settings, last.at if last else time.monotonic()
    if last and not last.hands_over:
        job_folder = recorder.end(ended_at, outcome)
        has_hung = recorder.devices.driver_silent_s > _HUNG_DRIVER_S
        undelivered = exports.flush(outcome, ended_at + settings.flush_timeout - _TIME_TO_REPORT_S)
        is_sound = outcome != "killed" and not (undelivered or has_hung)
        waits = is_sound and exports.has_tracker and channel.config.subject == CALL
        return channel.send(Done(job_folder, recorder.brief(), undelivered, waits))
    # No trainer will finalize the job. Slurm kills us with the trainer, which therefore waits a moment for the total.
    is_urgent = last is not None and "SLURM_JOB_ID" in os.environ
    exports.take_over(is_urgent)
    job_folder, deadline = recorder.end(ended_at, outcome), ended_at + settings.flush_timeout
    release_trainer = functools.cache(lambda: channel.send(Done(job_folder, recorder.brief(), [])))
    if not (is_urgent and exports.has_tracker):
        release_trainer()
    exports.flush(outcome, deadline)
    if (
        last is None
        and outcome == "killed"
        and channel.config.rank.global_rank == 0
        and channel.config.subject != SCRIPT
    ):
        _tell_ending(channel, job_folder)
    while last and not (is_urgent or channel.is_trainer_gone) and time.monotonic() < ended_at + _TRAINER_EXIT_S:
        time.sleep(0.05)  # It may still be closing its own log.
    if outcome != "killed":
        deadline += settings.finish_timeout
    return exports.finalize(job_folder, deadline, release_trainer)


def _tell_ending(channel: Channel, job_folder: Path) -> None:
    """The closing lines, for a trainer that did not live to print them."""
    from itwin_profile.delivery.closing import next_steps, result_lines

    with suppress_and_log("cannot summarize the job"):
        for line in [*result_lines(job_folder, None), *next_steps(job_folder, None)]:
            channel.warn(line)
