"""A decorated `train` that calls its decorated base."""

import time

import psutil
from file_logger import FileLogger
from scripted import tell

from itwin_profile import measure_gpu_utilization


class Base:
    measure_gpu_data, logger = True, FileLogger()

    @measure_gpu_utilization
    def train(self):
        time.sleep(1)
        return len(psutil.Process().children())


class Child(Base):
    @measure_gpu_utilization(probing_interval=0.5)
    def train(self):
        return super().train()


tell(samplers=Child().train())
