"""A monitor around four seconds of work, inside one that measures more."""

import time

import simgpu
from scripted import tell, truth

from itwin_profile import GPUMonitor, phase, step

(board,), collected = simgpu.boards(), []
with GPUMonitor(start_timeout=60):
    with phase("work"):
        board.work(2.3, 300)
        step(samples=5)
    with GPUMonitor(on_collect=collected.append) as inner, truth(board), phase("work"):
        board.work(4, 600)
        step(samples=7)
    time.sleep(0.3)
    tell(inner=inner.summary.to_dict())
    time.sleep(3)
tell(collected=len(collected))
