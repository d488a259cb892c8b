"""The host runs ten steps ahead. CUDA's events are stood in for by ones that follow the simulated board's queue."""

import time

import simgpu
import torch
from scripted import tell

from itwin_profile import GPUMonitor, phase

board = simgpu.boards()[0]


class Event:
    def __init__(self, enable_timing):
        self.at = None

    def record(self):
        self.at = max(time.monotonic(), board.step[board.steps - 1].start)

    def query(self):
        return time.monotonic() >= self.at

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return 1e3 * (end.at - self.at)


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.cuda.Event, torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = Event, lambda: True, bool
torch.cuda.synchronize = None
with GPUMonitor(cuda_events=True) as monitor:
    for number in range(1, 102):
        with phase("forward"):
            board.launch(0.03)
        optimizer.step()
        if number % 10 == 0:
            board.synchronize()
steady = monitor.summary.steady
tell(host_s=steady.step_time_s, gpu_s=steady.gpu_step_time_s, forward_s=monitor.summary.phases[0].gpu_time_s)
