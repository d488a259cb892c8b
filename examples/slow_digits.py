"""The demo's data and model. Reading a sample is slow, as it is from a network disk."""

import time

from torch import nn
from torch.utils.data import Dataset

from itwin_profile.trainer.digits import load_digits


class SlowDigits(Dataset):
    def __init__(self):
        self.digits = load_digits("train")

    def __len__(self):
        return len(self.digits)

    def __getitem__(self, index):
        time.sleep(0.002)  # This stands for reading and decoding a file.
        return self.digits[index]


def wide_net(width=2048):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )
