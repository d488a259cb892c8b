"""Measures one of these functions, healthy or troubled: jobs.py FUNCTION"""

import sys
import time

import simgpu

from itwin_profile import GPUMonitor, phase, step

board = simgpu.boards()[0]


def steady():
    for _ in range(20):
        board.work(0.25)
        step()


def allocator_warming_up():
    for n in range(20):
        board.memory_used, board.throttle = min(n, 4) << 30, 0x1 | 0x2
        board.work(0.25)


def long_validation():
    step()
    step()
    phase("validation")(board.work)(5)


def limit_lowered():
    board.work(2)
    board.limit_watts, board.throttle = 600, 0x4
    board.work(3)


def too_hot():
    board.throttle = 0x40
    board.work(3)


def leaking():
    for n in range(120):
        board.memory_used = (1 << 30) + (n << 25)
        board.work(0.05)


def busy():
    board.work(3.5)


def asleep():
    time.sleep(3.5)


with GPUMonitor(warmup_time=0, start_timeout=60):
    globals()[sys.argv[1]]()
