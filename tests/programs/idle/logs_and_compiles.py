"""Logs and compiles, then makes a second call with stack sampling off."""

import logging
import time

import torch

from itwin_profile import GPUMonitor

logging.basicConfig(stream=type("Stream", (), {"write": lambda self, text: None, "flush": lambda self: None})())
with GPUMonitor(warmup_time=0, start_timeout=60):
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        logging.warning("%s", list(range(1000)))
    torch.compile(lambda x: x.sin() + 1, backend=lambda graph, inputs: time.sleep(1.5) or graph)(torch.ones(2))
with GPUMonitor(idle_causes=False, savedir="off"):
    time.sleep(1)
