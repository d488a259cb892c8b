"""The callback through every stage, a failure, a resume, and LightningCLI with `cli.yaml`."""

import os

import lightning.pytorch as pl
from lightning.pytorch import loggers
from lightning.pytorch.cli import LightningCLI
from scripted import tell
from tiny_model import QUIET, Model

from itwin_profile.integrations.lightning import GPUMonitorCallback

try:
    GPUMonitorCallback(probing_intervall=1)
except ValueError as error:
    tell(refusal=str(error))


class Other(loggers.Logger):
    name, version, seen = "other", 0, []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.seen.append(metrics.get("gpu_power_W"))


def callback(savedir):
    return GPUMonitorCallback(probing_interval=0.2, warmup_time=0, savedir=savedir, flush_timeout=90)


trainer = pl.Trainer(max_epochs=2, logger=[loggers.CSVLogger("logs"), Other()], callbacks=callback("all"), **QUIET)
for stage in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
    stage(Model(step_s=0.6))  # An epoch of under a second has a range, and no energy.
tell(other=[watts for watts in Other.seen if watts])

uri, saver = os.environ["MLFLOW_TRACKING_URI"], pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=7)
first = loggers.MLFlowLogger(tracking_uri=uri)
try:
    pl.Trainer(max_epochs=3, logger=first, callbacks=[callback("resumed"), saver], **QUIET).fit(Model(fail_at=8))
except ValueError as error:
    tell(raised=str(error))
again = loggers.MLFlowLogger(tracking_uri=uri, run_id=first.run_id)
trainer = pl.Trainer(max_epochs=3, logger=again, callbacks=callback("resumed"), **QUIET)
trainer.fit(Model(), ckpt_path=saver.best_model_path)


class Unreadable:
    @property
    def world_size(self):
        raise OSError("cannot look inside")


callback("unused").setup(Unreadable(), None, "fit")

LightningCLI(Model, args=["fit", "--config", "cli.yaml"], save_config_callback=None)
