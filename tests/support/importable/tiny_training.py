"""A model and data for tests of `TorchTrainer`, and the plain loop that it is held against."""

import random
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from itwin_profile.loggers import Logger
from itwin_profile.trainer import TorchTrainer


def data(count=22, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator))


def net(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


class Augmented(Dataset):
    """Draws from each of the three generators that datasets use."""

    def __init__(self):
        self.plain = data()

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        inputs, target = self.plain[index]
        return inputs + (torch.randn(4) + random.random() + float(np.random.rand())) / 10, target


class Kept(Logger):
    """Keeps what it is given."""

    def __init__(self):
        super().__init__(log_freq="batch", log_on_workers=-1)
        self.params, self.metrics = {}, {}

    def log(self, item, identifier, kind="metric", step=None, batch_idx=None):
        if kind == "param":
            self.params.setdefault(identifier, item)
        else:
            self.metrics.setdefault(identifier, []).append(float(item))


class PreemptedError(Exception):
    pass


def train(config=(), kind=TorchTrainer, datasets=None, stop_in=None, **arguments):
    """Returns the trainer, with the trained model as `result`. It fails at the end of the epoch `stop_in`."""

    def interrupt(metrics):
        if trainer.current_epoch == stop_in:
            raise PreemptedError

    arguments = {"epochs": 3, "model": net(), "logger": Kept(), "progress_bar": False, **arguments}
    trainer = kind({"batch_size": 4, **dict(config)}, **arguments)
    if stop_in is not None:
        trainer.on_epoch_end = interrupt
    try:
        trainer.result = trainer.execute(*(datasets or [data()]))
    except PreemptedError:
        trainer.result = None
    return trainer


def plain_losses(
    optimizer=torch.optim.Adam, loss=None, scheduler=None, by_step=False, dtype=None, clip=None, batch_size=4, epochs=3
):
    """Each epoch's mean loss."""
    model, loss, means = net(), loss or nn.CrossEntropyLoss(), []
    optimizer = optimizer(model.parameters())
    scheduler = scheduler and scheduler(optimizer)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for _ in range(epochs):
        total = 0.0
        for inputs, targets in DataLoader(data(), batch_size):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype) if dtype else nullcontext():
                value = loss(model(inputs), targets)
            scaler.scale(value).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            total += value.item() * len(targets)
            if by_step:
                scheduler.step()
        if scheduler and not by_step:
            scheduler.step()
        means.append(total / len(data()))
    return means


def are_equal(model, other):
    return all(map(torch.equal, model.state_dict().values(), other.state_dict().values()))
