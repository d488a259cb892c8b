"""Trains until the test makes the file `stop`, and writes each power reading to `points.txt`."""

import time
from pathlib import Path

from scripted import tell

from itwin_profile import measure_gpu_utilization, phase, step
from itwin_profile.loggers import Logger


class Points(Logger):
    def log(self, *arguments, **keywords): ...
    def log_metrics(self, metrics):
        if "gpu_power_W" in metrics.values:
            with open("points.txt", "a") as file:
                print(metrics.timestamp_ms, metrics.values["gpu_power_W"], file=file)


class Trainer:
    logger = Points()

    @measure_gpu_utilization(backend="dcgm", probing_interval=0.25, warmup_time=0)
    def train(self):
        while not Path("stop").exists():
            with phase("batch"):
                time.sleep(0.05)
            step()
        return "trained"


tell(result=Trainer().train())
