"""Made-up text for a language model, with a token for each byte."""

import torch
from torch.utils.data import Dataset


class Sums(Dataset):
    def __init__(self, first: int, count: int, length: int = 32):
        self.numbers, self.length = range(first, first + count), length

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        text = " ".join(f"{number}+{other}={number + other}" for other in range(self.length))
        tokens = torch.tensor(list(text.encode()[: self.length]))
        return {"input_ids": tokens, "labels": tokens}
