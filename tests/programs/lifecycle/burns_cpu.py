"""Measures a second of work on the CPU."""

import time

from file_logger import FileLogger

from itwin_profile import GPUMonitor

with GPUMonitor(FileLogger(), warmup_time=0, probing_interval=0.5):
    end = time.process_time() + 1
    while time.process_time() < end:
        pass
