"""Tells the true idle time of planted stalls: planted.py WORK STEPS WORK_S LOAD_S SAVE_S AUGMENT_S"""

import io
import sys
import time

import simgpu
import torch
from scripted import tell

from itwin_profile import GPUMonitor, step

WORK, STEPS = sys.argv[1], int(sys.argv[2])
WORK_S, LOAD_S, SAVE_S, AUGMENT_S = map(float, sys.argv[3:])
board, monitor = simgpu.boards()[0], GPUMonitor(warmup_time=0, start_timeout=60)
idle_s = dict.fromkeys(["data loading", "checkpointing", "augment"], 0.0)


def stall(cause, seconds):
    start, busy_until = time.monotonic(), board._last.start
    time.sleep(seconds)
    idle_s[cause] += max(time.monotonic() - max(start, busy_until), 0)


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        stall("data loading", LOAD_S)
        return torch.zeros(1)


class SlowState:
    def __reduce__(self):
        stall("checkpointing", SAVE_S)
        return dict, ()


def augment():
    start, busy_until = time.monotonic(), board._last.start
    time.sleep(AUGMENT_S)  # AUGMENT
    idle_s["augment"] += max(time.monotonic() - max(start, busy_until), 0)


def work():
    """Whether the host waits for the GPU at once, never, a step later, or after it has loaded a batch."""
    if WORK == "one step ahead":
        board.synchronize()
    board.launch(WORK_S)
    if WORK == "prefetching":
        next(iter(torch.utils.data.DataLoader(SlowData())))
    if WORK in ("blocking", "prefetching"):
        board.synchronize()


batches = range(STEPS) if WORK == "prefetching" else torch.utils.data.DataLoader(SlowData())
with monitor:
    for _ in batches:  # LOAD
        augment()
        work()
        torch.save(SlowState(), io.BytesIO())  # SAVE
        step()
tell(**idle_s)
