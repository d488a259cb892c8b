"""Logs through `WandBLogger` inside a W&B run that the user has open, as a sweep's trial."""

import time

import wandb
from scripted import tell

from itwin_profile import GPUMonitor
from itwin_profile.loggers import WandBLogger

run, logger = wandb.init(mode="offline"), WandBLogger(offline_mode=True)
with logger.start_logging(), GPUMonitor(logger, flush_timeout=150):
    logger.log(0.5, "loss")
    time.sleep(1)
tell(is_open=wandb.run is run)
run.finish()
