"""A model whose steps take a known time, under the package that LIGHTNING_PACKAGE names."""

import importlib
import os
import time

import torch

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))


class Model(pl.LightningModule):
    def __init__(self, fail_at: int = -1, step_s: float = 0.1):
        super().__init__()
        self.layer, self.fail_at, self.step_s = torch.nn.Linear(2, 1), fail_at, step_s

    def training_step(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            raise ValueError("bad batch")
        time.sleep(self.step_s)
        return self.layer(batch).sum()

    def validation_step(self, batch, batch_idx):
        time.sleep(0.03)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(20, 2), batch_size=4)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
