"""Captures a whole training step in a CUDA graph, and replays it for each batch."""

import lifetime  # isort: split

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--load-s", type=float, default=0.0)
options = parser.parse_args()
WARM_UP_STEPS = 3
BATCH_SIZE, ROWS, WIDTH = 8, 1024, 4096


class Rows(Dataset):
    sample = torch.randn(ROWS, 16)

    def __len__(self):
        return (options.steps - WARM_UP_STEPS) * BATCH_SIZE

    def __getitem__(self, index):
        if options.load_s and index % BATCH_SIZE == 0:
            time.sleep(options.load_s)  # reads
        return self.sample


with torch.device("cuda"):
    model = nn.Sequential(nn.Linear(16, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
    inputs = torch.zeros(BATCH_SIZE, ROWS, 16)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, capturable=True)


def train_step():
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


side_stream = torch.cuda.Stream()
side_stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side_stream):
    for _ in range(WARM_UP_STEPS):
        optimizer.zero_grad()
        train_step()
torch.cuda.current_stream().wait_stream(side_stream)

graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    time.sleep(1.5)  # A large model's capture takes this long, and any thread has time to spoil it.
    loss = train_step()

for batch in DataLoader(Rows(), BATCH_SIZE):
    inputs.copy_(batch)
    graph.replay()
    loss.item()
print("loss", loss.item())
lifetime.end()
