"""Queues work on the second GPU, with no `set_device`, in a phase that waits for it."""

import time

import torch
from scripted import tell

from itwin_profile import GPUMonitor, phase

matrix = torch.zeros(8192, 8192, device="cuda:1")
with GPUMonitor() as monitor:
    with phase("products", synchronize=True):
        for _ in range(60):
            matrix @ matrix
    began = time.monotonic()
    torch.cuda.synchronize("cuda:1")
    left_s = time.monotonic() - began
(products,) = monitor.summary.phases
tell(left_s=left_s, duration_s=products.duration_s, gpu_time_s=products.gpu_time_s)
