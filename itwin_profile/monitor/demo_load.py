"""Drives the GPU of `backend: demo`: it is busy while the training thread runs a model, or its optimiser."""

import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from itwin_profile.backends.demo import FILE_VARIABLE, SENSORS
from itwin_profile.common.log import suppress_and_warn
from itwin_profile.common.threads import Thread, sleep
from itwin_profile.monitor.training_stack import TrainingStack

_IDLE_W = 80.0
_BUSY_W = 400.0
_LOOK_PERIOD_S = 0.005
_UPDATE_PERIOD_S = 0.1


def start_demo_load(training_thread: int, is_over: Callable[[], bool]) -> None:
    with suppress_and_warn("the demo's GPU cannot start"):
        descriptor = os.memfd_create("itwin-profile-demo")
        os.write(descriptor, SENSORS.pack(0, _IDLE_W, 0))
        os.environ[FILE_VARIABLE] = _path_of(descriptor)
        Thread(partial(_drive, descriptor, training_thread, is_over))


def _drive(descriptor: int, training_thread: int, is_over: Callable[[], bool]) -> None:
    updated_at = looked_at = time.monotonic()
    stack, busy_s, energy_J = TrainingStack(training_thread), 0.0, 0.0
    recent: deque[tuple[float, float]] = deque(maxlen=10)  # As on a real card, the power is a mean of a second.
    while not is_over():
        sleep(_LOOK_PERIOD_S)
        site, now = stack.site(), time.monotonic()
        is_busy = site is not None and site.activity in ("compute", "gpu_wait")
        busy_s, looked_at = busy_s + is_busy * (now - looked_at), now
        if (seconds := now - updated_at) >= _UPDATE_PERIOD_S - _LOOK_PERIOD_S / 2:
            joules = _IDLE_W * seconds + (_BUSY_W - _IDLE_W) * busy_s
            recent.append((joules, seconds))
            energy_J, power_W = energy_J + joules, sum(each for each, _ in recent) / sum(each for _, each in recent)
            os.pwrite(descriptor, SENSORS.pack(100 * busy_s / seconds, power_W, energy_J), 0)
            updated_at, busy_s = now, 0.0
    if os.environ.get(FILE_VARIABLE) == _path_of(descriptor):
        del os.environ[FILE_VARIABLE]
    os.close(descriptor)


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
