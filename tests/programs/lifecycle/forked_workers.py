"""Keeps DataLoader workers alive, and raises once the test makes the file `stop`."""

import torch
from file_logger import FileLogger
from scripted import tell, wait_for_file

from itwin_profile import measure_gpu_utilization


@measure_gpu_utilization(warmup_time=0, probing_interval=0.25)
def train(self):
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
    tell(started=int(next(batches)))
    wait_for_file("stop")
    raise KeyError("the user's own")


train(type("Trainer", (), {"logger": FileLogger()}))
