"""Works in bursts, with an `on_collect` that returns False at its third call."""

import os

import simgpu
from scripted import bursts, tell

from itwin_profile import GPUMonitor

calls = []


def collect(values):
    calls.append({**values, "pid": os.getpid()})
    return len(calls) < 3


with GPUMonitor(on_collect=collect):
    while len(calls) < 3:
        bursts(simgpu.boards()[0], 0.5)
    bursts(simgpu.boards()[0], 2)
tell(calls=calls, pid=os.getpid())
