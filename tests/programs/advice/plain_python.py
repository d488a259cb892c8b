"""`plain_python.py WORKERS`: each sample takes a millisecond or two of plain Python, and then calls torch."""

import sys

import simgpu
import torch
from scripted import tell

from itwin_profile import GPUMonitor


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4800

    def __getitem__(self, index):
        total = sum(number * number for number in range(30_000))  # the slow line
        return torch.ones(64) + total % 2


board, optimizer = simgpu.boards()[0], torch.optim.SGD([torch.ones(1, requires_grad=True)])
with GPUMonitor() as monitor:
    for _ in torch.utils.data.DataLoader(Data(), 100, num_workers=int(sys.argv[1])):
        board.work(0.01)
        optimizer.step()
tell(location=monitor.summary.findings[0].location, switch_interval_s=sys.getswitchinterval())
