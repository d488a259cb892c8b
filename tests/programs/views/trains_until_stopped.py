"""Trains in a phase of the given name until the test makes the file `stop`: trains_until_stopped.py PHASE"""

import sys
import time
from pathlib import Path

import torch
from scripted import tell

from itwin_profile import GPUMonitor, phase, step

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with GPUMonitor(probing_interval=0.5), phase(sys.argv[1]):
    tell(started=True)
    while not Path("stop").exists():
        optimizer.zero_grad()
        model(torch.randn(32, 8)).square().mean().backward()
        optimizer.step()
        step(samples=32)
        time.sleep(0.05)
