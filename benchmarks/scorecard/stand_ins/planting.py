"""What an edited script calls: it ends the script in time, tells its true pace, and sizes the faults."""

import gc
import json
import os
import sys
import time
from functools import partial

import numpy as np
import torch

SECONDS = float(os.environ["PLANTING_SECONDS"])
STATE = {"weights": torch.zeros(4)}
_PAGEABLE_BYTES_PER_S = 12e9 * float(os.environ["PLANTING_SPEED"])  # as tests/simcuda has it
_CYCLES_PER_S = 1.98e9
_FIRST_STEPS = 4

steps, read_s, _began_at = 0, 0.0, None
torch.distributions.Distribution.set_default_validate_args(False)  # Simulated kernels leave any value.


def end_of_step():
    global steps, _began_at
    steps += 1
    if steps == _FIRST_STEPS:
        torch.cuda.synchronize()
        _began_at = time.monotonic()
    elif progress() >= 1 and steps % 8 == _FIRST_STEPS:  # after whole cycles
        torch.cuda.synchronize()
        print("\nTOLD", json.dumps({"step_s": (time.monotonic() - _began_at) / (steps - _FIRST_STEPS)}))
        sys.exit()


def progress():
    return (time.monotonic() - _began_at) / SECONDS if _began_at else 0.0


def cycles(seconds):
    return int(seconds * _CYCLES_PER_S) + 1


def tensor(seconds):
    return torch.zeros(int(seconds * _PAGEABLE_BYTES_PER_S), dtype=torch.uint8)


def turns(seconds):
    began_at = time.thread_time()
    sum(i * i for i in range(200_000))
    return int(200_000 * seconds / (time.thread_time() - began_at))


def heap(seconds):
    """Objects enough for a collection to take that long."""
    objects = []
    while True:
        began_at = time.thread_time()
        gc.collect()
        if time.thread_time() - began_at >= seconds:
            return objects
        objects += [[] for _ in range(400_000)]


def autocast():
    """As `full_precision` advises, with the binary cross entropy kept out."""
    forward = torch.nn.BCELoss.forward

    def outside_autocast(loss, output, target):
        with torch.autocast("cuda", enabled=False):
            return forward(loss, output.float(), target)

    torch.nn.BCELoss.forward = outside_autocast
    # With its cache, a weight would keep its first step's cast. The rig's convolutions lack bf16.
    torch.autocast("cuda", torch.float16, cache_enabled=False).__enter__()


def table():
    rows = np.random.default_rng(0).normal(size=(200_000, 9))
    return {"data": rows[:, 1:], "target": rows[:, 0]}


def ratings():
    """What NCF loads: the training and test pairs, the counts of users and items, and the pairs that are known."""
    pairs = np.random.default_rng(0).integers(0, 4000, size=(40_000, 2)).tolist()
    return pairs, pairs[:100], 4000, 4000, set(map(tuple, pairs))


class SlowFile:
    """Each flush is slow. It has no frame of Python, as a real disk has none."""

    write = staticmethod(len)

    def __init__(self, seconds):
        self.flush = partial(time.sleep, seconds)


class Ignored:
    def __init__(self, *arguments, **options):
        pass

    def __getattr__(self, name):
        return Ignored
