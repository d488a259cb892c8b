"""Sets its MLflow password once the test says so, while it is being measured."""

import os

from scripted import wait_for_file

from itwin_profile import GPUMonitor
from itwin_profile.loggers import MLFlowLogger

with GPUMonitor(MLFlowLogger(experiment_name=os.environ["EXPERIMENT"]), warmup_time=0):
    wait_for_file("log in")
    os.environ.update(MLFLOW_TRACKING_USERNAME="ann", MLFLOW_TRACKING_PASSWORD="late-password")
    wait_for_file("stop")
