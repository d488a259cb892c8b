"""Starts CUDA in mid-call, on board 2: starts_cuda_late.py PROPERTIES_AS_JSON"""

import json
import sys
import time

import simgpu
from fake_torch import start_cuda
from scripted import truth

from itwin_profile import GPUMonitor

with GPUMonitor(warmup_time=0), truth(simgpu.boards()[2]):
    time.sleep(1.5)
    start_cuda({0: json.loads(sys.argv[1])})
    time.sleep(2)
