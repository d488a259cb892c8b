"""A trainer that logs a file and then metrics, until the test makes the file `stop`."""

import os

from scripted import wait_for_file

from itwin_profile import measure_gpu_utilization
from itwin_profile.loggers import MLFlowLogger
from itwin_profile.trainer import TorchTrainer


class Trainer(TorchTrainer):
    @measure_gpu_utilization(savedir="own-folder", warmup_time=0)
    def train(self):
        self.log("weights", "checkpoint", kind="text")
        self.log(0.5, "loss", step=1)
        wait_for_file("stop")


Trainer(logger=MLFlowLogger(experiment_name=os.environ["EXPERIMENT"]), measure_gpu_data=True).execute()
