"""Measures into loggers that raise and block, beside two that work."""

import threading
import time

from file_logger import FileLogger
from scripted import tell

from itwin_profile import GPUMonitor
from itwin_profile.loggers import Logger, LoggersCollection


class Raises(Logger):
    def log(self, *args, **kwargs):
        raise OSError("no route")


class Blocks(Logger):
    def log(self, *args, **kwargs):
        threading.Event().wait()


class Foreign:  # Not one of ours, so it stays in this process.
    def __init__(self):
        self.seen = []

    def log(self, item, identifier, kind="metric", step=None):
        self.seen.append((identifier, step))


foreign = Foreign()
loggers = LoggersCollection([Raises(), Blocks(), FileLogger(), foreign])
with GPUMonitor(loggers, warmup_time=0, probing_interval=0.25, flush_timeout=3):
    time.sleep(1.5)
tell(foreign=[step for key, step in foreign.seen if key == "gpu_power_W"])
