"""Trains until our own job run is there, and only then opens a run: logs_at_the_end.py SUFFIX_OF_EXPERIMENT"""

import os
import sys
import time

import mlflow

from itwin_profile import step

mlflow.set_experiment(os.environ["EXPERIMENT"])
end = time.monotonic() + 6  # long enough for the test's bound on the energy
while time.monotonic() < end or len(mlflow.search_runs(output_format="list")) < 2:
    step()
    time.sleep(0.5)
mlflow.set_experiment(os.environ["EXPERIMENT"] + sys.argv[1])
with mlflow.start_run(run_name="theirs"):
    mlflow.log_metric("accuracy", 1)
