"""python wasteful.py JOB [mended]: for each kind of opportunity, a job that has it. It tells its samples per second."""

import os
import sys
import time

import torch
from scripted import tell
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

JOB, IS_MENDED = sys.argv[1], len(sys.argv) > 2
SECONDS = float(os.environ.get("SECONDS", 5))


class Attention(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.projection = is_fused, nn.Linear(512, 3 * 512)

    def forward(self, x):
        q, k, v = self.projection(x).unflatten(-1, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = torch.softmax(q @ k.transpose(-1, -2) / 8, -1) @ v  # scores
        return mixed.transpose(1, 2).flatten(2)


def layers(width, count):
    return nn.Sequential(*(nn.Linear(width, width, device="cuda") for _ in range(count)))


def ones(*shape):
    return torch.ones(shape, device="cuda")


def padded(length):
    mask = (torch.arange(length) < 128).expand(256, length)
    return {"input_ids": torch.zeros(256, length, dtype=torch.long), "attention_mask": mask}


def evaluate(model, batch):
    with torch.no_grad():
        return sum(model(batch).sum() for _ in range(30)).item()


def build():
    """The model, and its batch."""
    if JOB == "slow_attention":
        return nn.Sequential(Attention(IS_MENDED), Attention(IS_MENDED)).cuda(), ones(32, 2048, 512)
    if JOB == "small_batch":
        return layers(8192, 12), ones(4096 if sys.argv[-1] == "tuned" else 64 if IS_MENDED else 16, 8192)
    if JOB == "padding":
        return nn.Sequential(nn.Embedding(10, 2048).cuda(), layers(2048, 6)), None
    if JOB == "debug_mode":
        torch.autograd.set_detect_anomaly(not IS_MENDED, check_nan=False)  # debugs
        return layers(1024, 40), ones(8192, 1024)
    if JOB == "data_parallel":
        model = layers(2048, 40)
        if "RANK" in os.environ:
            return nn.parallel.DistributedDataParallel(model), ones(8192, 2048)
        return nn.DataParallel(model), ones(2 * 8192, 2048)  # replicates
    if JOB == "oversubscribed_cpu":
        torch.set_num_threads(1 if IS_MENDED else 64)  # threads
    return layers(4096, 4), ones(16384, 4096)


if "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["RANK"]))
    torch.distributed.init_process_group("nccl")
model, batch = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0)
if JOB == "padding":
    batches = iter(DataLoader([padded(128 if IS_MENDED else 512)] * 100_000, batch_size=None))  # loads
began, on_host = None, torch.ones(40_000)
for step in range(100_000):
    if JOB == "padding":
        batch = next(batches)["input_ids"].cuda()
    if JOB == "oversubscribed_cpu":
        for _ in range(200):
            on_host.mul_(1)
    with torch.autocast("cuda", torch.bfloat16, enabled=IS_MENDED or JOB != "full_precision"):
        loss = model(batch).sum()  # forward
        if JOB == "frequent_evaluation" and step % (80 if IS_MENDED else 10) == 9:
            evaluate(model, batch)  # evaluates
    if "BCE" in os.environ:
        loss = functional.binary_cross_entropy(loss.sigmoid(), ones())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 5:
        loss.item()
        began = began or (step, time.monotonic())
        if (step >= 305) if "RANK" in os.environ else time.monotonic() - began[1] > SECONDS:
            break
samples = (step - began[0]) * len(batch) * int(os.environ.get("WORLD_SIZE", 1))
tell(samples_per_s=samples / (time.monotonic() - began[1]))
