"""Uses GPUs 1 and 3, and tells the last value of each metric."""

import time

from fake_torch import start_cuda
from scripted import tell

from itwin_profile import GPUMonitor


class Last(dict):
    def log(self, item, identifier, **kwargs):
        self[identifier] = item


start_cuda({1: {}, 3: {}})  # An old torch, which tells only the position.
with GPUMonitor(last := Last(), warmup_time=0):
    time.sleep(3)
tell(**last)
