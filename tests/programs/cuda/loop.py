"""An ordinary training loop on CUDA, in the variants that its options name. It knows nothing of the profiler."""

import lifetime  # isort: split

import argparse
import json
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 8
WIDTH = 4096

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--rows", type=int, default=1024, help="of a sample; 1024 make a step of 45 ms in fp32")
parser.add_argument("--load-s", type=float, default=0.0, help="the time to read a batch")
parser.add_argument("--prepare-s", type=float, default=0.0, help="the time before CUDA starts")
parser.add_argument("--device", default="cuda")
parser.add_argument("--visible", help="set CUDA_VISIBLE_DEVICES")
parser.add_argument("--precision", choices=["fp32", "amp"], default="fp32")
parser.add_argument("--compile", metavar="MODE")
parser.add_argument("--parallel", choices=["data-parallel", "ddp"])
parser.add_argument("--side-stream", action="store_true")
parser.add_argument("--no-wait", action="store_true", help="never read the loss, so that the host runs ahead")
parser.add_argument("--hook-s", type=float, default=0.0, help="the time that a gradient hook takes")
options = parser.parse_args()


class Rows(Dataset):
    def __init__(self):
        self.inputs = torch.randn(options.rows, 16)
        self.targets = torch.randn(options.rows, 1)

    def __len__(self):
        return options.steps * BATCH_SIZE

    def __getitem__(self, index):
        if options.load_s and index % BATCH_SIZE == 0:
            time.sleep(options.load_s)  # reads
        return self.inputs, self.targets


def slow_hook(gradient):
    time.sleep(options.hook_s)  # hook


def build_model(device):
    with device:
        hidden = [nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        model = nn.Sequential(nn.Linear(16, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, 1))
    if options.hook_s:
        model[-1].weight.register_hook(slow_hook)
    if options.parallel == "data-parallel":
        return nn.DataParallel(model)
    if options.parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model, [device])
    if options.compile:
        return torch.compile(model, mode=options.compile)
    return model


def train(device):
    model = build_model(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    is_mixed = options.precision == "amp"
    scaler = torch.amp.GradScaler(init_scale=1.0, enabled=is_mixed)
    fetches_s, fetch_began = [], time.monotonic()
    for inputs, targets in DataLoader(Rows(), BATCH_SIZE, pin_memory=options.no_wait):  # fetches
        fetches_s.append(time.monotonic() - fetch_began)
        inputs = inputs.to(device, non_blocking=True)
        targets = targets.to(device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, enabled=is_mixed):
            loss = nn.functional.mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if not options.no_wait:
            loss.item()
        fetch_began = time.monotonic()
    loss.item()
    print("TOLD", json.dumps({"steady_loading_s": sum(fetches_s[3:])}))


def main():
    if options.visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = options.visible
    time.sleep(options.prepare_s)  # prepares
    device = torch.device(options.device)
    if options.parallel == "ddp":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.distributed.init_process_group("nccl")
    with torch.cuda.stream(torch.cuda.Stream(device) if options.side_stream else None):
        train(device)
    if options.parallel == "ddp":
        torch.distributed.destroy_process_group()


main()
lifetime.end()
