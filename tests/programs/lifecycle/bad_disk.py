"""Measures into a logger in memory, with `full` under a limit on the size of files: bad_disk.py TROUBLE"""

import resource
import sys
import time

from scripted import tell

from itwin_profile import GPUMonitor


class Collects:
    def __init__(self):
        self.seen = []

    def log(self, item, identifier, kind="metric", step=None):
        self.seen += [step] * (identifier == "gpu_power_W")


if sys.argv[1] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
with GPUMonitor(logger := Collects(), warmup_time=0, probing_interval=0.1) as monitor:
    time.sleep(2.5)
tell(steps=logger.seen, energy_J=monitor.summary.gpu_energy_J)
