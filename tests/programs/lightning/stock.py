"""Knows nothing of the profiler. Each rank draws a wattage of its own, and epoch 3 is the best."""

import os

import lightning.pytorch as pl
import simgpu
from tiny_model import QUIET, Model


class Working(Model):
    def training_step(self, batch, batch_idx):
        index = int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[self.local_rank])
        simgpu.boards()[index].load(100 * (self.global_rank + 1), 100)
        loss = super().training_step(batch, batch_idx)
        simgpu.boards()[index].load(1)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(abs(self.current_epoch - 3)), sync_dist=True)


def main():
    logger = pl.loggers.MLFlowLogger(os.environ["EXPERIMENT"], tracking_uri=os.environ["MLFLOW_TRACKING_URI"])
    saver = pl.callbacks.ModelCheckpoint("saved", monitor="val_loss")
    pl.Trainer(max_epochs=6, logger=logger, callbacks=[saver], **QUIET).fit(Working())


main()
