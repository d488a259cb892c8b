"""A rank that measures into loggers other than MLflow's, at their defaults."""

import time

from itwin_profile import GPUMonitor
from itwin_profile.loggers import ConsoleLogger, TensorBoardLogger

with GPUMonitor([TensorBoardLogger(), ConsoleLogger()], warmup_time=0, flush_timeout=60):
    time.sleep(3)
