"""Epochs of `TorchTrainer` and of a plain loop in turn. The fastest of each has the least noise."""

import time

import torch
from scripted import tell
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from itwin_profile.loggers import ConsoleLogger
from itwin_profile.trainer import TorchTrainer

ON_GPU = torch.cuda.is_available()
WIDTH, BATCH_SIZE, STEPS, EPOCHS = (4096, 1024, 20, 15) if ON_GPU else (512, 64, 20, 40)
data = TensorDataset(torch.randn(BATCH_SIZE * STEPS, 64), torch.zeros(BATCH_SIZE * STEPS, dtype=torch.long))
hidden = [nn.Linear(WIDTH, WIDTH) for _ in range(8 if ON_GPU else 2)]
model = nn.Sequential(nn.Linear(64, WIDTH), *hidden, nn.Linear(WIDTH, 10))
ours_s, plain_s = [], []


def plain_epoch(trainer):
    total, device, optimizer = 0.0, trainer.device, trainer.optimizer
    for inputs, targets in DataLoader(data, BATCH_SIZE, shuffle=True, pin_memory=ON_GPU):
        optimizer.zero_grad()
        scores = model(inputs.to(device, non_blocking=True))
        loss = nn.functional.cross_entropy(scores, targets.to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return float(total)


class InTurn(TorchTrainer):
    def train_epoch(self):
        began = time.perf_counter()
        loss = super().train_epoch()
        ours_s.append(time.perf_counter() - began)
        return loss

    def on_epoch_end(self, metrics):
        began = time.perf_counter()
        plain_epoch(self)
        plain_s.append(time.perf_counter() - began)


config = {"batch_size": BATCH_SIZE, "optimizer": "sgd"}
InTurn(config, EPOCHS, model, logger=ConsoleLogger(), progress_bar=False, measure_gpu_data=ON_GPU).execute(data)
tell(plain_step_ms=1e3 * min(plain_s) / STEPS, slower_percent=100 * (min(ours_s) / min(plain_s) - 1))
