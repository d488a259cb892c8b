"""`shapes.py NAME`: a job of one shape on CUDA. It knows nothing of the profiler."""

import json
import os
import random
import sys
import threading
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH = 4096


def layers(device="cuda"):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, device=device), nn.ReLU(), nn.Linear(WIDTH, WIDTH, device=device))


class Training:
    def __init__(self, model=None):
        self.model = model or layers()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)

    def step(self, rows=8192):
        self.optimizer.zero_grad()
        loss = self.model(torch.empty(rows, WIDTH, device="cuda")).mean()
        loss.backward()
        self.optimizer.step()
        return loss


def copies(pins=False):
    training, batch = Training(), torch.zeros(1 << 20)
    for (inputs,) in DataLoader([(batch,)] * 400, 4, pin_memory=pins):  # builds the loader
        inputs.to("cuda", non_blocking=pins)  # copies
        training.step(256).item()


def pinned_copies():
    copies(pins=True)


def on_a_thread():
    def train():
        training = Training()
        for _ in range(50):
            training.step().item()
            time.sleep(0.1)  # on the thread

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


def numpy_list():
    training, array = Training(), torch.zeros(4_000_000).numpy()
    for _ in DataLoader(range(50)):
        training.step().item()
        array.tolist()  # lists


def split_model():
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers("cuda:0"), layers("cuda:1")

        def forward(self, inputs):
            return self.second(self.first(inputs).to("cuda:1"))

    training = Training(Split())
    for _ in range(90):
        training.step().item()


def ranks(rows_of):
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")
    training = Training(nn.parallel.DistributedDataParallel(layers()))
    draw = random.Random(rank)
    for _ in range(120):
        training.step(rows_of(rank, draw)).item()
    torch.distributed.destroy_process_group()


def slow_rank():
    ranks(lambda rank, draw: 16384 if rank else 10240)


def uneven_lengths():
    ranks(lambda rank, draw: draw.randint(1024, 20480))


def generates():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=100, eos_token_id=None)).cuda().eval()
    prompts = torch.ones(2, 5, dtype=torch.long, device="cuda")
    outputs = [model.generate(prompts, max_new_tokens=7, pad_token_id=0) for _ in range(6)]
    print("TOLD", json.dumps({"tokens": sum(output.numel() - prompts.numel() for output in outputs)}))


globals()[sys.argv[1]]()
