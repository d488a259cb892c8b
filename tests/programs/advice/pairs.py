"""`pairs.py KIND slow|mended SECONDS`: a job with one kind of trouble, or the same job mended as its finding advises.

It marks nothing. The model is real and tiny, and its kernels are queued on a simulated board.
"""

import gc
import io
import os
import sys
import time

import simgpu
import torch

KIND, IS_SLOW, SECONDS = sys.argv[1], sys.argv[2] == "slow", float(sys.argv[3])
RANK = int(os.environ.get("RANK", 0))
board = simgpu.boards()[RANK]


class Loss:
    """A value on the GPU."""

    def item(self):
        board.synchronize()


class Data(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(self.seconds / 4)  # the slow line
        return torch.ones(4)


class Model(torch.nn.Linear):
    began_at = None

    def forward(self, batch):
        self.began_at = self.began_at or time.monotonic()
        if KIND == "launch_bound" and IS_SLOW:
            for _ in range(20):
                board.launch(0.002)
                time.sleep(0.005)
        elif KIND == "straggler" and IS_SLOW:  # Rank 1 has four times the work, and rank 0 spins meanwhile.
            board.launch(0.32 if RANK else 0.08)
            board.launch(0 if RANK else 0.24, watts=150)
        elif KIND == "straggler":
            board.launch(0.2)
        elif KIND == "throttled":
            is_hot = IS_SLOW and time.monotonic() > self.began_at + 4
            board.throttle, board.busy_mhz = 0x40 * is_hot, 1000 if is_hot else 2000
            board.launch(0.08 if is_hot else 0.04)
        else:
            board.launch(0.04)
        return super().forward(batch)


class SlowDisk(io.BytesIO):
    def flush(self):
        time.sleep(0.5)


def next_batch():
    time.sleep(0.06)  # the host's line
    return torch.ones(4, 4)


def compute_metrics():
    time.sleep(0.04)


def loader():
    if KIND == "input_bound":
        return torch.utils.data.DataLoader(Data(0.06), 4, num_workers=0 if IS_SLOW else 2)
    if KIND in ("slow_workers", "slow_spawned_workers"):
        method = "spawn" if "spawned" in KIND else "fork"
        return torch.utils.data.DataLoader(Data(0.2 * IS_SLOW), 4, num_workers=2, multiprocessing_context=method)
    if KIND == "host_bound" and IS_SLOW:
        return (next_batch() for _ in range(100_000))
    return torch.utils.data.DataLoader(Data(0.06 * (KIND == "host_bound")), 4, num_workers=2 * (KIND == "host_bound"))


def main():
    model, loss = Model(4, 1), Loss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scale = torch.compile(lambda value, name: value * len(name), backend="eager") if KIND == "recompiling" else None
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    records = [[number] for number in range(1_000_000 * (KIND == "gc_pauses"))]
    if KIND == "gc_pauses" and not IS_SLOW:
        gc.freeze()
    if KIND == "slow_startup" and IS_SLOW:
        time.sleep(12)  # the slow start
    end = None
    for number, batch in enumerate(loader()):
        model(scale(batch, f"run {number * IS_SLOW}") if scale else batch).sum().backward()
        optimizer.step()
        if KIND != "sync_bound" or IS_SLOW or number % 50 == 49:
            loss.item()  # the wait
        if KIND == "sync_bound":
            compute_metrics()
        if KIND == "checkpoint_bound" and IS_SLOW and number % 10 == 9:
            torch.save(model.state_dict(), SlowDisk())
        if KIND == "gc_pauses" and number % 5 == 4:
            gc.collect()
        if time.monotonic() > (end := end or time.monotonic() + SECONDS):
            break
    print(number + 1, len(records))


if __name__ == "__main__":
    main()
