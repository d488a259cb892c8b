"""One of two ranks, of which rank 1 is slow to tokenize."""

import os
import time

import simgpu
import torch
import torch.distributed as dist

from itwin_profile import GPUMonitor

board = simgpu.boards()[int(os.environ["RANK"])]
dist.init_process_group("gloo")


def tokenize():
    time.sleep(0.3 * dist.get_rank())  # TOKENIZE


with GPUMonitor(warmup_time=0, start_timeout=60):
    for _ in range(12):
        tokenize()
        board.work(0.2)
        board.load(130, 100)
        dist.all_reduce(torch.ones(1))
        board.load()
dist.destroy_process_group()
