"""Epochs of 600 J until the test makes the file `stop`. It tells each one's true energy, and a checksum."""

import os
import random
import time

import simgpu
from scripted import tell

from itwin_profile import GPUMonitor, phase, step
from itwin_profile.loggers import MLFlowLogger

(board,), true_J = simgpu.boards(), []
random.seed(0)
with GPUMonitor(MLFlowLogger(experiment_name=os.environ["EXPERIMENT"]), warmup_time=0, start_timeout=60):
    tell(started=True)
    while not os.path.exists("stop"):
        with phase("epoch"):
            start = time.monotonic()
            board.work(1, 600)
            step(samples=1)
            true_J.append(board.joules_at(time.monotonic()) - board.joules_at(start))
        last_draw = random.random()
tell(true_J=true_J, last_draw=last_draw)
