"""Data and a model for the quick start: scikit-learn's 8x8 digits, which need no download."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from itwin_profile.errors import import_extra
from itwin_profile.trainer.values import one_of, whole_number

_VALIDATION_EVERY = 5


def load_digits(split: str = "train") -> TensorDataset:
    """Every fifth image is for validation."""
    split = one_of("split", split, ("train", "validation"))
    digits = import_extra("sklearn.datasets", "torch").load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    is_chosen = (torch.arange(len(labels)) % _VALIDATION_EVERY == 0) == (split == "validation")
    return TensorDataset(images[is_chosen], labels[is_chosen])


class DigitsNet(nn.Sequential):
    """A small convolutional classifier of 8 by 8 images."""

    def __init__(self, channels: int = 32) -> None:
        channels = whole_number("channels", channels, 1)
        super().__init__(
            nn.Conv2d(1, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(2 * channels * 16, 10),
        )
