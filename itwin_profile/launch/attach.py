"""`attach`: measures a job from outside, without signalling or tracing it."""

import os
import signal
import time
from contextlib import suppress

import psutil

from itwin_profile.backends.visibility import VISIBILITY_VARIABLES
from itwin_profile.common.log import warn
from itwin_profile.common.processes import is_running, update_environment
from itwin_profile.common.ranks import Rank
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.mlflow.logger import MLFlowLogger
from itwin_profile.monitor.measured_call import MeasuredCall
from itwin_profile.recording.job_id import identify_job
from itwin_profile.settings import Settings

_CHECK_PERIOD_S = 0.1


def attach_to(pid: int, settings: Settings, name: str | None) -> None:
    """Returns when the process has ended, or this one is interrupted."""
    if not is_running(pid) or pid == os.getpid():
        raise ConfigError(f"there is no running process with the id {pid}")
    attached_at = time.time()
    with suppress(psutil.Error):  # Another user's variables cannot be read.
        theirs = psutil.Process(pid).environ()
        update_environment({variable: theirs.get(variable) for variable in VISIBILITY_VARIABLES})
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    call = MeasuredCall(settings, Rank(), identify_job(settings, Rank(), name=name), tree=pid)
    call.give_target(MLFlowLogger().target.joining_active_run(Rank()))
    call.start()
    with suppress(KeyboardInterrupt):
        warn(f"measuring the GPUs of process {pid} and its children, until it ends or you press Ctrl-C")
        warn("idle causes are not available this way; start the job with `itwin-profile run` to get them")
        while is_running(pid, since=attached_at):
            time.sleep(_CHECK_PERIOD_S)
    call.stop()
    call.finish()
