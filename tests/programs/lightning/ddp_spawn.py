"""Two spawned ranks under `pytorch_lightning`, with an offline W&B logger."""

import pytorch_lightning as pl
from tiny_model import QUIET, Model

from itwin_profile.integrations.lightning import GPUMonitorCallback

if __name__ == "__main__":
    logger = pl.loggers.WandbLogger(project="spawned", offline=True)
    callback = GPUMonitorCallback(warmup_time=0, probing_interval=0.2, flush_timeout=90)
    pl.Trainer(max_epochs=2, devices=2, strategy="ddp_spawn", logger=logger, callbacks=callback, **QUIET).fit(Model())
