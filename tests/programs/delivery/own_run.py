"""Measures twice inside a run that has the user's own description and tags."""

import os
import time

import mlflow

from itwin_profile import GPUMonitor

mlflow.set_experiment(os.environ["EXPERIMENT"])
with mlflow.start_run(description="mine", tags={"host": "my name for it"}):
    for _ in range(2):
        with GPUMonitor(metric_prefix="system/"):
            mlflow.log_metric("loss", 1)
            time.sleep(1)
