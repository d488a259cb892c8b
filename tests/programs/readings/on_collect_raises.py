"""Measures with an `on_collect` that always raises."""

import time

from itwin_profile import GPUMonitor

with GPUMonitor(on_collect=lambda values: 1 / 0, probing_interval=0.2):
    time.sleep(1.5)
