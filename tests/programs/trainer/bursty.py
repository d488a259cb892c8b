"""A `TorchTrainer` whose boards work in bursts for SECONDS, rank 1's for less."""

import os

import simgpu
from scripted import bursts, truth

from itwin_profile import measure_gpu_utilization
from itwin_profile.trainer import TorchTrainer


class BurstyTrainer(TorchTrainer):
    @measure_gpu_utilization
    def train(self):
        self.board = simgpu.boards()[self.strategy.local_rank()]
        with truth(self.board):
            super().train()

    def on_epoch_end(self, metrics):
        bursts(self.board, float(os.environ["SECONDS"]) * (1 - self.strategy.local_rank() / 4) / self.epochs)
