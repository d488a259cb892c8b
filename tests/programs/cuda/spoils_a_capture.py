"""Asks about an event from another thread, while a graph is captured."""

from concurrent.futures import ThreadPoolExecutor

import torch

values, event = torch.zeros(8, device="cuda"), torch.cuda.Event()
event.record()
with torch.cuda.graph(torch.cuda.CUDAGraph()), ThreadPoolExecutor() as pool:
    pool.submit(event.query).exception()
    values + 1
