"""A `TorchTrainer` whose boards play the timeline that TRACE names while it trains."""

import csv
import os
import time

import simgpu
from scripted import truth

from itwin_profile import measure_gpu_utilization
from itwin_profile.trainer import TorchTrainer

SECONDS = 12


class ReplayedTrainer(TorchTrainer):
    @measure_gpu_utilization
    def train(self):
        with open(os.environ["TRACE"]) as file:
            shares = [float(row["gpu_busy_share"]) for row in csv.DictReader(file)]
        board = simgpu.boards()[self.strategy.local_rank()]
        with truth(board):
            start = time.monotonic()
            board.play(start + 0.5, shares * round(1e3 * SECONDS / len(shares)), 0.001)
            super().train()
            board.synchronize()
