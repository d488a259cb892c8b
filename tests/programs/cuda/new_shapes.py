"""A compiled model that meets a new shape every few steps."""

import lifetime  # isort: split

import torch
from torch import nn

model = torch.compile(nn.Sequential(nn.Linear(16, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda(), dynamic=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for rows in range(1024, 1024 + 5):
    for _ in range(10):
        model(torch.zeros(rows, 16, device="cuda")).mean().backward()
        optimizer.step()
lifetime.end()
