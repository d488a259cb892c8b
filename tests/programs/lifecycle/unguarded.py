"""Has no `__main__` guard, and a logger that tells what the sampler's process is like."""

import json
import multiprocessing
import os
import sys
import time

import psutil
import torch  # noqa: F401
from file_logger import FileLogger
from scripted import tell

from itwin_profile import GPUMonitor

print("top level")


class Spy(FileLogger):
    def destroy_logger_context(self):
        modules = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
        facts = {
            "daemon": multiprocessing.current_process().daemon,
            "torch": "torch" in sys.modules,
            "pid": os.getpid(),
        }
        print("TOLD", json.dumps(dict(facts, script=any("unguarded.py" in str(name) for name in modules))))


with GPUMonitor(Spy(), warmup_time=0, probing_interval=0.2):
    tell(children=[child.pid for child in psutil.Process().children()], listed=multiprocessing.active_children())
    time.sleep(1)
tell(left=len(psutil.Process().children()))
