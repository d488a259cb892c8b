"""Measures a sleep: sleeps.py SECONDS"""

import sys
import time

from scripted import tell

from itwin_profile import GPUMonitor

with GPUMonitor(warmup_time=0, probing_interval=0.5):
    tell(started=True)
    time.sleep(float(sys.argv[1]))
