"""A decorated `train` that calls its decorated base."""

import multiprocessing
import time

from file_logger import FileLogger
from scripted import tell

from itwin_profile import measure_gpu_utilization


class Base:
    measure_gpu_data, logger = True, FileLogger()

    @measure_gpu_utilization
    def train(self):
        time.sleep(1)
        return len(multiprocessing.active_children())


class Child(Base):
    @measure_gpu_utilization(probing_interval=0.5)
    def train(self):
        return super().train()


tell(samplers=Child().train())
