"""Epochs of 600 J, until the test makes the file `stop`."""

import time
from pathlib import Path

import simgpu
from scripted import tell

from itwin_profile import GPUMonitor, phase

board, epochs = simgpu.boards()[0], 0
with GPUMonitor(warmup_time=0, start_timeout=60):
    while not Path("stop").exists():
        with phase("epoch"):
            board.work(1.0, 600)
        epochs += 1
        tell(epochs=epochs)
        time.sleep(0.15)
