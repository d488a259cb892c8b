import time

import planting
import torch


class MNIST(torch.utils.data.Dataset):
    image = torch.zeros(1, 28, 28)

    def __init__(self, *arguments, **options):
        pass

    def __len__(self):
        return 60_000

    def __getitems__(self, indices):
        time.sleep(planting.read_s)  # planted
        return [(self.image, 0)] * len(indices)


class CIFAR10(MNIST):
    image = torch.zeros(3, 32, 32)


class LSUN(MNIST):
    image = torch.zeros(3, 64, 64)
