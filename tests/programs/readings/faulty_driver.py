"""Asks a faulty driver for readings, and is then killed: faulty_driver.py FAULT"""

import os
import sys

import simgpu
from scripted import tell

from itwin_profile import get_gpu_stats

simgpu.boards()[0].faults = simgpu.Fault[sys.argv[1]]
tell(stats=[get_gpu_stats(start_timeout=2) for _ in range(50)])
os.kill(os.getpid(), 9)
