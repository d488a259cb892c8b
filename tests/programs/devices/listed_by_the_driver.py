"""Turns up in the driver's process list of board 1."""

import os
import time

import simgpu

from itwin_profile import GPUMonitor

with GPUMonitor(warmup_time=0):
    simgpu.boards()[1].pid = os.getpid()
    time.sleep(2)
