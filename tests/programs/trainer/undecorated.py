"""A subclass whose `train` lacks the decorator, on data that is slow to load."""

import time

import torch
from scripted import tell
from tiny_training import data, net, plain_losses

from itwin_profile.loggers import MLFlowLogger
from itwin_profile.trainer import TorchTrainer


class Slow(torch.utils.data.Subset):
    def __getitems__(self, indices):
        time.sleep(0.5)
        return super().__getitems__(indices)

    def __getitem__(self, index):
        return super().__getitem__(index)


class Undecorated(TorchTrainer):
    def train(self):
        tell(losses=[self.train_epoch() for _ in range(self.epochs)], plain=plain)


plain = plain_losses()
config = {"batch_size": 4, "shuffle_train": False, "amp": True}
trainer = Undecorated(config, 3, net(), logger=MLFlowLogger(), measure_gpu_data=True, checkpoints_location="saved")
trainer.execute(Slow(data(), range(22)))
