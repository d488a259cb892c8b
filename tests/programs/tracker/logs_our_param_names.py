"""Logs params of its own once the monitor has delivered to its run."""

import mlflow

from itwin_profile import GPUMonitor
from tests.support.waiting import wait_until

with mlflow.start_run() as run, GPUMonitor(warmup_time=0):
    wait_until(lambda: "gpu_power_W" in mlflow.get_run(run.info.run_id).data.metrics, "the first delivery")
    mlflow.log_params(dict.fromkeys(["strategy", "global_rank", "global_world_size", "probing_interval"], "own"))
