"""Lightning on two GPUs, after a preparation."""

import lifetime  # isort: split

import argparse
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--prepare-s", type=float, default=0.0)
options = parser.parse_args()
BATCH_SIZE, ROWS, WIDTH = 8, 2048, 4096


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))

    def training_step(self, batch, index):
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


time.sleep(options.prepare_s)
data = TensorDataset(torch.randn(1, ROWS, 16).expand(2 * options.steps * BATCH_SIZE, -1, -1))
trainer = lightning.Trainer(
    accelerator="gpu", devices=2, max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(Model(), DataLoader(data, BATCH_SIZE))
torch.cuda.synchronize()
lifetime.end()
