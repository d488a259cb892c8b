"""Rank 0 opens an MLflow run after two seconds: opens_a_run_late.py TRACKING_URI"""

import os
import sys
import time

time.sleep(2)
if os.environ["SLURM_PROCID"] == "0":
    import mlflow

    mlflow.set_tracking_uri(sys.argv[1])
    mlflow.set_experiment("theirs")
    with mlflow.start_run(run_name="opened late"):
        pass
