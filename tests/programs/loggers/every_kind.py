"""Gives `MLFlowLogger` an item of every kind, and reads two of them back."""

import pathlib

import matplotlib.figure
import mlflow
import numpy
import torch
from scripted import tell

from itwin_profile.loggers import MLFlowLogger

model, logger = torch.nn.Linear(2, 1), MLFlowLogger(experiment_name="kinds", run_name="mine", run_description="why")
pathlib.Path("data.csv").write_text("1,2")
with logger.start_logging():
    logger.log(torch.tensor(0.5), "loss (%)", step=3)
    logger.log(9.0, "dropped", batch_idx=1)
    logger.save_hyperparameters({"optimizer": {"lr": 0.1}, "hf_token": "hf_abcdef", "max_tokens": 5})
    logger.log(0.2, "optimizer.lr", kind="param")
    logger.log("hello", "notes/first", kind="text")
    logger.log({"a": numpy.arange(2)}, "table", kind="dict")
    logger.log(matplotlib.figure.Figure(), "plot", kind="figure")
    logger.log(numpy.zeros((4, 4, 3)), "picture", kind="image")
    logger.log("data.csv", "inputs", kind="artifact")
    logger.log(model, "model", kind="model")
    mlflow.log_metric("fluent", 1)
    loaded = mlflow.pytorch.load_model(f"runs:/{logger.run_id}/model")
    tell(
        same=torch.equal(loaded.weight, model.weight),
        table=mlflow.artifacts.load_dict(f"runs:/{logger.run_id}/table.json"),
    )
