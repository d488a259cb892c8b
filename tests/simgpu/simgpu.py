#!/usr/bin/env python3
"""Simulated GPUs with known true energy, behind the real pynvml and amdsmi bindings.

    python simgpu.py [--vendor amd] [--card h100] [--gpus 4] -- COMMAND...

runs COMMAND on idle simulated boards. See README.md for the Python interface.
"""

from __future__ import annotations

import argparse
import bisect
import ctypes
import enum
import importlib.util
import mmap
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
MAX_STEPS = 262144


class Fault(enum.IntFlag):
    NONE = 0
    NO_POWER = 1
    NO_ENERGY = 2
    NO_INSTANT = 4
    NO_UTIL = 8
    NO_MEMORY = 16
    LOST = 32
    HANG = 64
    CRASH = 128
    MIG = 256
    NO_AVERAGE = 512
    STUCK_COUNTER = 1024
    NO_GPM = 2048
    PARTITION = 4096
    XID = 8192  # A subscriber is told of one double-bit ECC error.


class Step(ctypes.Structure):
    _fields_ = [
        (n, ctypes.c_double)
        for n in ("start", "watts", "util", "joules_before", "util_before", "tensor", "tensor_before")
    ]


class Card(ctypes.Structure):
    """How one model's sensors behave. Times are in seconds. README.md has the sources."""

    _fields_ = [
        ("idle_watts", ctypes.c_double),  # with a CUDA context open
        ("default_limit_watts", ctypes.c_double),
        ("period", ctypes.c_double),  # between updates of power and energy
        ("instant_window", ctypes.c_double),  # what instant power averages over
        ("util_period", ctypes.c_double),
        ("util_window", ctypes.c_double),
        ("noise", ctypes.c_double),  # largest relative error of one power reading
        ("call_seconds", ctypes.c_double),  # CPU time of a read of the counter or of instant power
        ("lost_per_read", ctypes.c_double),  # the time whose energy such a read hides from the counter
    ]


CARDS = {
    "ideal": Card(70, 700, 0.1, 0.025, 0.1, 1 / 6, 0, 0, 0),
    "h100": Card(122, 700, 0.1, 0.025, 0.2, 0.2, 0.02, 0, 0),
    "a100": Card(80, 400, 0.10115, 0.025, 0.2023, 0.2023, 0.02, 0, 0),
    "v100": Card(55, 300, 0.02, 0.01, 1 / 6, 1 / 6, 0.02, 0, 0),
    "geforce": Card(100, 350, 0.1, 0.1, 1.0, 1.0, 0.02, 0.004, 0.013),
}
NAMES = {
    "ideal": b"Simulated NVIDIA H100",
    "h100": b"Simulated NVIDIA H100 80GB HBM3",
    "a100": b"Simulated NVIDIA A100-SXM4-80GB",
    "v100": b"Simulated Tesla V100-SXM2-32GB",
    "geforce": b"Simulated NVIDIA GeForce RTX 3090",
}


class Board(ctypes.Structure):
    """One GPU. README.md lists the fields that may be set, at any time."""

    _fields_ = [
        *[(n, ctypes.c_int64) for n in ("faults", "throttle", "celsius", "memory_used", "pid", "other_pid", "hip_id")],
        *[(n, ctypes.c_int64) for n in ("counter_joules", "steps", "limit_watts", "busy_mhz", "counter_reads")],
        *[(n, ctypes.c_double) for n in ("lost_joules", "shown_lost_joules", "shown_at", "read_at")],
        ("card", Card),
        ("name", ctypes.c_char * 64),
        ("step", Step * MAX_STEPS),
    ]

    def load(self, watts: float | None = None, util: float = 0) -> None:
        """Draw this load from now on, or from the end of queued work. One process drives a board."""
        self._append(max(time.monotonic(), self._last.start), self.card.idle_watts if watts is None else watts, util)

    def play(self, start: float, busy_shares: Sequence[float], bin_s: float) -> None:
        """Follow a recorded timeline from the `time.monotonic()` instant `start`, then fall idle."""
        idle, busy = self.card.idle_watts, 0.85 * self.card.default_limit_watts
        for index, share in enumerate([*busy_shares, 0]):
            self._append(start + index * bin_s, idle + share * (busy - idle), 100 * share)

    def launch(self, seconds: float, watts: float = 600, util: float = 100) -> None:
        """Queue work behind earlier work and return at once, as a CUDA kernel launch does."""
        self.load(watts, util)
        self._append(self._last.start + seconds, self.card.idle_watts, 0)

    def synchronize(self) -> None:
        time.sleep(max(0, self._last.start - time.monotonic()))

    def work(self, seconds: float, watts: float = 600, util: float = 100) -> None:
        """Block while busy, then fall idle."""
        self.launch(seconds, watts, util)
        self.synchronize()

    @property
    def _last(self) -> Step:
        return self.step[self.steps - 1]

    def _append(self, start: float, watts: float, util: float) -> None:
        util_before = self._last.util_before + self._last.util * (start - self._last.start)
        self.step[self.steps] = Step(start, watts, util, self.joules_at(start), util_before, util / 4, util_before / 4)
        self.steps += 1

    def joules_at(self, t: float) -> float:
        """True energy up to the `time.monotonic()` instant `t`; subtract two of them."""
        index = bisect.bisect_right(range(self.steps), t, key=lambda i: self.step[i].start)
        step = self.step[max(index - 1, 0)]
        return step.joules_before + step.watts * (t - step.start)

    def reset_counter(self) -> None:
        """Restart the energy counter near zero, as a driver reload does."""
        self.counter_joules = -int(self.joules_at(time.monotonic() - 0.2))


def boards(state: str | Path | None = None) -> list[Board]:
    """The boards of the rig that this process runs in, in the driver's order."""
    with open(state or os.environ["SIMGPU_STATE"], "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return list((Board * (len(memory) // ctypes.sizeof(Board))).from_buffer(memory))


def build(vendor: str, folder: Path) -> None:
    """Compile the vendor's driver, with a NOT_SUPPORTED stub for every other call its binding names."""
    binding, source, library, pattern, unsupported = {
        "nvidia": ("pynvml", "nvml.c", "libnvidia-ml.so.1", r'_nvmlGetFunctionPointer\("(\w+)"\)', 3),
        "amd": ("amdsmi", "amdsmi.c", "libamd_smi.so", r"_libraries\['libamd_smi.so'\]\.(\w+)", 2),
    }[vendor]
    spec = importlib.util.find_spec(binding)
    if spec is None or spec.origin is None:
        raise SystemExit(f"simgpu: install the {binding} binding first")
    origin = Path(spec.origin)
    text = (origin.with_name("amdsmi_wrapper.py") if vendor == "amd" else origin).read_text()
    stub = "__attribute__((weak)) int {}(void) {{ return {}; }}\n"
    stubs = folder / "stubs.c"
    stubs.write_text("".join(stub.format(n, unsupported) for n in sorted(set(re.findall(pattern, text)))))
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", folder / library, HERE / source, stubs], check=True)


@contextmanager
def rig(
    gpus: int = 1, vendor: str = "nvidia", built: Path | None = None, card: str = "h100"
) -> Iterator[tuple[list[Board], dict[str, str]]]:
    """Yield idle boards, and the environment in which a new process finds them. `built` has the driver already."""
    with tempfile.TemporaryDirectory(prefix="simgpu-") as name:
        folder = Path(name)
        if built is None:
            build(vendor, folder)
        if vendor == "nvidia":  # Some tools take this command's presence as proof of a GPU.
            (folder / "nvidia-smi").write_text("#!/bin/sh\n")
            (folder / "nvidia-smi").chmod(0o755)
        state = folder / "boards"
        with open(state, "wb") as file:
            file.truncate(gpus * ctypes.sizeof(Board))
        made = boards(state)
        for index, board in enumerate(made):
            board.card, board.limit_watts = CARDS[card], int(CARDS[card].default_limit_watts)
            board.step[0] = Step(time.monotonic() - 3600, board.card.idle_watts, 0, 0, 0)
            board.name = NAMES[card] if vendor == "nvidia" else b"Simulated AMD Instinct"
            board.steps, board.celsius, board.memory_used, board.hip_id = 1, 40, 1 << 30, index
        env = {**os.environ, "SIMGPU_STATE": str(state), "SIMGPU_VENDOR": vendor}
        for variable, first in (("LD_LIBRARY_PATH", built or folder), ("PATH", folder), ("PYTHONPATH", HERE)):
            env[variable] = os.pathsep.join(filter(None, [str(first), env.get(variable)]))
        yield made, env


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vendor", choices=["nvidia", "amd"], default="nvidia")
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    with rig(options.gpus, options.vendor, card=options.card) as (_, env):
        return subprocess.run(options.command, env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
