"""Takes five steps, then hangs with a GPU that reads busy until the test makes the file `stop`."""

import os
import time

import simgpu

from itwin_profile import GPUMonitor, step

board = simgpu.boards()[0]


def hang():
    board.load(130, 100)
    while not os.path.exists("stop"):
        time.sleep(0.5)


with GPUMonitor(warmup_time=0, start_timeout=60):
    for _ in range(5):
        board.work(0.2)
        step()
    hang()
