"""python saves_and_logs.py TRACKER [FILE]: a slow loader, and at each step a checkpoint and a point in MLflow."""

import os
import sys
import time

import mlflow
import torch
from torch.utils.data import DataLoader


class Slow:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.ones(2)


mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("trial")
os.remove("old.pt")
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for step, batch in enumerate(DataLoader(Slow())):  # loads
    model(batch).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), sys.argv[2] if sys.argv[2:] else "model.pt")
    mlflow.log_metric("step", step)
