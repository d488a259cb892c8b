"""`healthy.py SEED SECONDS`: one of many jobs that keep their GPU busy, each with its own step and habits."""

import io
import random
import sys
import time

import simgpu
import torch

draw, board = random.Random(int(sys.argv[1])), simgpu.boards()[0]
step_s, waits_every = draw.choice([0.01, 0.03, 0.1, 0.4]), draw.choice([1, 1, 5, 20])
workers, accumulates, validates, saves = (
    draw.choice([0, 2]),
    draw.choice([1, 2]),
    draw.random() < 0.5,
    draw.random() < 0.5,
)
watts = draw.uniform(0.6, 0.98) * board.card.default_limit_watts
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(
    torch.ones(8 * round(3 / step_s), 4), 8, num_workers=workers, persistent_workers=workers > 0
)
end = time.monotonic() + float(sys.argv[2])
while time.monotonic() < end:
    for number, batch in enumerate(loader, 1):
        board.launch(step_s, watts)
        model(batch).sum().backward()
        if number % accumulates == 0:
            optimizer.step()
        if number % waits_every == 0 and (step_s > 0.01 or number % 20 == 0):
            board.synchronize()
    board.synchronize()
    for _ in range(3 * validates):
        board.work(0.1, watts)
    if saves:
        torch.save(model.state_dict(), io.BytesIO())
