"""Works during the warm-up, and idles for a moment after it."""

import time

import simgpu

from itwin_profile import GPUMonitor

with GPUMonitor(warmup_time=3, start_timeout=60):
    simgpu.boards()[0].work(2.8)
    time.sleep(0.4)
