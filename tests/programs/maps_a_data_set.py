"""Reads through a memory-mapped file of 1.5 GiB, beside forked children that share 300 MiB with it."""

import mmap
import os
import time

import simgpu

from itwin_profile import GPUMonitor

shared = b"x" * (300 << 20)
for _ in range(3):
    if os.fork() == 0:
        time.sleep(8)
        os._exit(0)
with open("data.bin", "w+b") as file:
    file.truncate(1536 << 20)
    data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
with GPUMonitor(warmup_time=0, probing_interval=0.25, start_timeout=60):
    for part in range(24):
        sum(data[part << 26 : (part + 1) << 26 : 4096])
        simgpu.boards()[0].work(0.2)
