"""Trains as the ranks of whichever launcher is named first. Each loads its batches in a DataLoader worker."""

import os
import sys
import time

import torch
import torch.distributed as dist
from scripted import note_training, tell

SECONDS = float(os.environ.get("SECONDS_OF_TRAINING", 3))


def train():
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tell(**{f"training_{rank}": os.getpid()})
    for batch in torch.utils.data.DataLoader(
        torch.ones(int(10 * SECONDS), 2), num_workers=1, multiprocessing_context="fork"
    ):
        model(batch).sum().backward()
        optimizer.step()
        note_training(rank)
        time.sleep(0.1)
        if os.path.exists("fail") and rank == 1:
            tell(raised_at=time.time())
            raise RuntimeError("rank 1 has failed")
        if os.path.exists("enough"):
            break


def join_and_train(index=None, count=None):
    if index is None:
        dist.init_process_group("gloo")
    else:
        node = int(os.environ.get("SLURM_PROCID") or os.environ.get("RANK") or 0)
        nodes = int(os.environ.get("SLURM_NTASKS") or os.environ.get("WORLD_SIZE") or 1)
        store = f"file://{os.path.abspath('rendezvous')}"
        dist.init_process_group("gloo", store, rank=node * count + index, world_size=nodes * count)
    train()
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1]:
        case "alone":
            train()
        case "launched":
            join_and_train()
        case "spawn":
            torch.multiprocessing.spawn(join_and_train, (2,), nprocs=2)
        case "fabric":
            from lightning.fabric import Fabric

            Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
            train()
        case "accelerate":
            from accelerate import Accelerator

            Accelerator(cpu=True)
            train()
        case "notebook":
            from accelerate import debug_launcher, notebook_launcher

            launch = notebook_launcher if torch.cuda.is_available() else debug_launcher
            launch(lambda: (__import__("accelerate").Accelerator(cpu=True), train())[1], num_processes=2)
