"""Three folds, each with a run of its own, on as many ranks as the launcher has started."""

import os
import time

import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        time.sleep(0.1)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


for fold in range(3):
    logger = MLFlowLogger(os.environ["EXPERIMENT"], f"fold-{fold}", os.environ["MLFLOW_TRACKING_URI"])
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_steps=25, logger=logger, devices=int(os.environ.get("WORLD_SIZE", 1)), **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 2)))
