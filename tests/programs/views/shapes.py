"""`shapes.py SHAPE SECONDS`: a job for the pages to show. It is healthy, a straggler, failing, or has many phases."""

import os
import sys
import time

import simgpu
import torch

from itwin_profile import phase

SHAPE, SECONDS, RANK = sys.argv[1], float(sys.argv[2]), int(os.environ.get("RANK", 0))
board = simgpu.boards()[RANK]
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def augment():
    time.sleep(0.3)


def train(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if SHAPE == "straggler" and RANK == 1:
            augment()
        elif SHAPE == "straggler":
            board.launch(0.3, watts=150)  # It spins in a collective.
        board.launch(0.2)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        board.synchronize()


if SHAPE == "phases":
    for name in ["<b>a very long name</b> " * 5, *(f"part {number}" for number in range(7))]:
        with phase(name):
            train(SECONDS / 16)
    for number in range(int(SECONDS)):
        with phase(["generator", "critic"][number % 2]):
            train(0.5)
else:
    train(SECONDS)
if SHAPE == "fails":
    model(torch.ones(5))  # the mistake
