"""Our thread in the trainer fails after four seconds of eight."""

import time

from itwin_profile import GPUMonitor
from itwin_profile.monitor.observer import TrainerObserver

with GPUMonitor(probing_interval=0.25):
    time.sleep(4)
    TrainerObserver.update = None
    time.sleep(4)
