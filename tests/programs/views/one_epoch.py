"""Sleeps through one epoch."""

import time

from itwin_profile import GPUMonitor, phase

with GPUMonitor(probing_interval=0.2, warmup_time=0), phase("epoch"):
    time.sleep(1.5)
