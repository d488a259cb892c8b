"""A rank that serves its metrics from PORT on, until the test makes the file `stop`."""

import os

from scripted import wait_for_file

from itwin_profile import GPUMonitor, phase
from itwin_profile.loggers import PrometheusLogger

logger = PrometheusLogger(port=int(os.environ["PORT"]))
with logger.start_logging(int(os.environ["RANK"])), GPUMonitor(logger, warmup_time=0, probing_interval=0.5):
    logger.log(0.5, "loss")
    with phase("epoch"), phase('the "hard" part'):
        wait_for_file("stop")
