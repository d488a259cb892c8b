"""Draws a job that ends badly at some rank, step and line, and judges what we say of it."""

import random
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.support.cuda import PYTHON, CudaLab, torchrun
from tests.support.lab import ROOT
from tests.support.waiting import wait_until

STALL_TIMEOUT_S = 2
# Each way to end: its kind, the signal, and the line. A signal comes while the rank has been at that line for a while.
WAYS = {
    "raises": ("exception", None, "{}['missing']"),
    "asks the GPU for too much": ("gpu_out_of_memory", None, "torch.empty(1 << 40, device=device)"),
    "asks the host for too much": ("host_out_of_memory", None, "bytearray(1 << 50)"),
    "blocks": ("hang", None, "threading.Event().wait()"),
    "holds the interpreter lock": ("hang", None, "while True: ctypes.PyDLL(None).sleep(1000)"),
    "has an Xid error": ("gpu_fault", None, "break_gpu('XID'); time.sleep(2); raise RuntimeError('launch failure')"),
    "loses its GPU": ("gpu_fault", None, "break_gpu('LOST'); time.sleep(2); raise RuntimeError('unknown error')"),
    "fills the disk": ("disk_full", None, "open('/dev/full', 'wb', 0).write(b'0')"),
    "is interrupted": ("interrupted", "SIGINT", "soon(signal.SIGINT); time.sleep(9)"),
    "is killed": ("signal", "SIGKILL", "soon(signal.SIGKILL); time.sleep(9)"),
    "is terminated": ("signal", "SIGTERM", "soon(signal.SIGTERM); time.sleep(9)"),
    "crashes": ("signal", "SIGSEGV", "soon(signal.SIGSEGV); time.sleep(9)"),
    "vanishes": ("unknown", None, "soon(None); time.sleep(9)"),
}
_SET_UP = """import ctypes, os, signal, threading, time
import torch, torch.distributed as dist
rank, device = int(os.environ.get("RANK", 0)), "cuda" if torch.cuda.is_available() else "cpu"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
def soon(number):
    threading.Timer(1.6, lambda: os.kill(os.getpid(), number) if number else os._exit(3)).start()
def break_gpu(fault):
    import simgpu
    simgpu.boards()[rank].faults = simgpu.Fault[fault]
if device == "cuda":
    torch.cuda.set_device(rank)
model = torch.nn.Linear(*[2048 if device == "cuda" else 8] * 2, device=device)
batch = torch.empty(model.in_features, model.in_features, device=device)
if "RANK" in os.environ:
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(100_000):"""
_STEP = ["optimizer.zero_grad()", "loss = model(batch).sum()", "loss.backward()", "optimizer.step()", "loss.item()"]


class Planted(NamedTuple):
    way: str
    ranks: int = 1
    rank: int = 0
    step: int = 20
    position: int = 0  # among the lines of a step

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        ranks = draw.randint(1, 4)
        way = list(WAYS)[seed % len(WAYS)]
        return cls(way, ranks, draw.randrange(ranks), draw.randint(5, 60), draw.randint(0, len(_STEP)))

    @property
    def lines(self):
        planted = [f"if (rank, step) == ({self.rank}, {self.step}):", f"    {WAYS[self.way][2]}"]
        step = [*_STEP[: self.position], *planted, *_STEP[self.position :]]
        return [*_SET_UP.splitlines(), *(f"    {line}" for line in step)]

    @property
    def truth(self):
        """The kind, the rank and the line."""
        return WAYS[self.way][0], self.rank, f"train.py:{len(_SET_UP.splitlines()) + self.position + 2}"

    def run(self, lab, on_cuda=False):
        """Returns the process and its summary. A hang is ended by SIGTERM, once it has been announced."""
        script, python, rig = lab.write("train.py", "\n".join(self.lines)), sys.executable, []
        if on_cuda:
            CudaLab(lab)
            python, rig = (
                PYTHON,
                [PYTHON, ROOT / "tests/simcuda/simcuda.py", "--gpus", self.ranks, "--speed", 0.1, "--"],
            )
        else:
            lab.gpus(self.ranks)
        launcher = ["--", python, *torchrun(self.ranks)] if self.ranks > 1 else []
        command = [python, "-m", "itwin_profile", "run", "--offline", *launcher, script]
        process = lab.spawn(*rig, *command, ITWIN_PROFILE_STALL_TIMEOUT=STALL_TIMEOUT_S, OMP_NUM_THREADS=1)
        if self.truth[0] == "hang":
            wait_until(lambda: "seems to hang" in process.stderr, "the warning", timeout_s=90)
            outermost = psutil.Process(process.pid)
            with suppress(psutil.Error):
                (outermost.children()[0] if rig else outermost).send_signal(signal.SIGTERM)
        process.popen.wait(300)
        wait_until(lambda: not lab.summary().running, "the samplers")
        return process, lab.summary()
