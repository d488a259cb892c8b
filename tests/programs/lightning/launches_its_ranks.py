"""Lets Lightning launch a second rank and loader workers, and tells which callbacks each rank has."""

import lightning.pytorch as pl
import sitecustomize
import torch
from lightning.pytorch.cli import LightningCLI
from scripted import tell
from tiny_model import QUIET, Model


class Own(pl.Callback): ...


defaults = dict(max_epochs=2, devices=2, logger=False, callbacks=[Own()], **QUIET)
trainer = LightningCLI(Model, trainer_defaults=defaults, save_config_callback=None, run=False).trainer
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=4, num_workers=2))
names = [type(each).__name__ for each in trainer.callbacks]
from itwin_profile.integrations.lightning import GPUMonitorCallback  # noqa: E402  Until here it is a stock script.

has_ours = [type(each).__name__ for each in pl.Trainer(callbacks=GPUMonitorCallback(), **QUIET).callbacks]
tell(**{f"rank {trainer.global_rank}": [sitecustomize.MARK, names, has_ours.count("GPUMonitorCallback")]})
