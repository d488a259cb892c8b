"""Measures until the test makes the file `stop`, and tells how long stopping took."""

import time

import simgpu
from file_logger import FileLogger
from scripted import tell, truth, wait_for_file

from itwin_profile import GPUMonitor

with GPUMonitor(FileLogger(), warmup_time=0, probing_interval=0.25, flush_timeout=4) as monitor:
    with truth(simgpu.boards()[0]):
        tell(started=True)
        wait_for_file("stop")
    stopping_at = time.monotonic()
tell(stop_s=time.monotonic() - stopping_at)
