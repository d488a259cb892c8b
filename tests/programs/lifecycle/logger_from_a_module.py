"""Measures with a logger whose class is in a module of the user's."""

import time

import noisy_module

from itwin_profile import GPUMonitor

with GPUMonitor(noisy_module.FileLogger(), warmup_time=0):
    time.sleep(1)
