"""A rank that logs to MLflow for SECONDS, or else until the test makes the file `stop`."""

import os
import time

import simgpu
from scripted import meet, tell, truth, wait_for_file

from itwin_profile import GPUMonitor
from itwin_profile.loggers import MLFlowLogger

meet(int(os.environ.get("WORLD_SIZE", 1)))
logger = MLFlowLogger(experiment_name=os.environ.get("EXPERIMENT", "test"))
with GPUMonitor(logger, warmup_time=0, probing_interval=0.5, start_timeout=60) as monitor:
    with truth(simgpu.boards()[int(os.environ.get("RANK", 0))]):
        tell(started=True)
        time.sleep(float(os.environ["SECONDS"])) if "SECONDS" in os.environ else wait_for_file("stop")
    stopping_at = time.monotonic()
tell(stop_s=time.monotonic() - stopping_at)
