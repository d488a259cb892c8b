"""Leaves its GPU idle for most of four seconds, and then raises."""

import time

import simgpu

from itwin_profile import GPUMonitor, phase

with GPUMonitor(start_timeout=60), phase("d\xe9but"):
    simgpu.boards()[0].work(0.5)
    time.sleep(3.5)
    raise ValueError("a secret")  # FAILS
