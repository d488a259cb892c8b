"""The Lightning callback on two ranks, logging to MLflow, TensorBoard and CSV.

python examples/lightning_callback.py
"""

import os

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from stock_lightning import Regressor

from itwin_profile.integrations.lightning import GPUMonitorCallback

if __name__ == "__main__":
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    trainer = Trainer(
        max_epochs=10,
        accelerator="gpu" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        strategy="ddp",
        logger=[CSVLogger("logs", "csv"), TensorBoardLogger("logs", "tb"), MLFlowLogger(tracking_uri=tracking_uri)],
        callbacks=[GPUMonitorCallback(probing_interval=0.25, warmup_time=0)],
    )
    trainer.fit(Regressor())
