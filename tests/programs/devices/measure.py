"""Measures a sleep of SECONDS, once all ranks are there."""

import os
import time

from scripted import meet

from itwin_profile import GPUMonitor

meet(int(os.environ.get("WORLD_SIZE", 1)))
with GPUMonitor(warmup_time=0, probing_interval=0.25, start_timeout=60):
    time.sleep(float(os.environ.get("SECONDS", 1.2)))
