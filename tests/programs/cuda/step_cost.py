"""The time that measuring adds to an empty step on the training thread. The fastest lap has the least noise."""

import timeit

import torch
from scripted import tell

from itwin_profile import GPUMonitor


class Optimizer(torch.optim.Optimizer):
    def step(self):
        pass


optimizer = Optimizer([torch.ones(1, device="cuda", requires_grad=True)], {})


def step_us(steps, laps):
    loader = torch.utils.data.DataLoader([torch.ones(1)] * 2 * steps, 2)
    return min(timeit.repeat(lambda: [optimizer.step() for _ in loader], number=1, repeat=laps)) * 1e6 / steps


bare_us, bare_first_us = step_us(1000, 60), step_us(4, 60)
with GPUMonitor(cuda_events=False):
    counting_us = step_us(1000, 60) - bare_us
with GPUMonitor():
    first_us = step_us(4, 4) - bare_first_us
    timing_us = step_us(1000, 60) - bare_us
tell(counting_us=counting_us, timing_us=timing_us, first_us=first_us)
