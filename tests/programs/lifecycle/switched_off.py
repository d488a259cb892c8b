"""Calls a decorated method with measuring off, and tells what was started and imported."""

import sys
import threading

import psutil
from scripted import tell

from itwin_profile import measure_gpu_utilization
from itwin_profile.loggers import MLFlowLogger


class Trainer:
    measure_gpu_data, logger = "false", MLFlowLogger()

    @measure_gpu_utilization
    def train(self, value):
        return value, len(psutil.Process().children()), threading.active_count()


tell(result=Trainer().train(7), heavy=[name for name in ("mlflow", "torch", "numpy") if name in sys.modules])
