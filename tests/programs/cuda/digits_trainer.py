"""A decorated trainer, as a user writes it."""

import lifetime  # isort: split

import time

from itwin_profile import measure_gpu_utilization
from itwin_profile.trainer import TorchTrainer


class DigitsTrainer(TorchTrainer):
    @measure_gpu_utilization
    def train(self):
        began = time.time()
        super().train()
        lifetime.end(began)
