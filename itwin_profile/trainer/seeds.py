"""Seeds. Each epoch's follow from `random_seed` and its number, so a resumed job needs no saved random state."""

import random
from typing import Any

import numpy as np
import torch

_NUMPY_SEEDS = 2**32


def seed_process(seed: int) -> None:
    _seed_host(seed)
    torch.manual_seed(seed)  # and its GPUs


def derived_seed(*numbers: int) -> int:
    """Python's hash of whole numbers is the same in every process."""
    return hash(numbers)


class SeedingIndex(int):
    """An index that seeds the DataLoader worker which receives it.

    torch seeds a persistent worker once. Its random numbers would depend on the epoch in which the process began.
    """

    seed: int

    def __new__(cls, index: int, seed: int) -> "SeedingIndex":
        self = super().__new__(cls, index)
        self.seed = seed
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_index, (int(self), self.seed)


def _receive_index(index: int, seed: int) -> int:
    if torch.utils.data.get_worker_info() is not None:
        _seed_host(seed)
    return index


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % _NUMPY_SEEDS)
    torch.default_generator.manual_seed(seed)
