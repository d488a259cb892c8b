"""Epochs of phases at three wattages, and the true energy of each."""

import time

import simgpu
from scripted import tell

from itwin_profile import GPUMonitor, phase, step

board = simgpu.boards()[0]
true_joules = {"heavy": 0, "light": 0, "rest": 0}


def timed(name, watts):
    with phase(name):
        start = time.monotonic()
        board.work(1.03, watts)
        true_joules[name] += board.joules_at(time.monotonic()) - board.joules_at(start)


with GPUMonitor(warmup_time=0, start_timeout=60):
    board.work(2.5, 250)  # The counter is read seldom at first, so the earliest phases could have no energy.
    for _ in range(5):
        with phase("epoch"):
            timed("heavy", 600), timed("rest", 70), timed("light", 250)
            with phase("blink"):
                step(samples=10, tokens=100)
tell(**true_joules)
