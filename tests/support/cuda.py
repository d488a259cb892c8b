"""Runs scripts on the CUDA build of torch: on this machine's GPUs if it has enough, and else on simulated ones."""

import json
import os
import platform
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pytest

from tests.support.lab import PROGRAMS, ROOT, Lab, Process
from tests.support.programs import free_port, require_program

PYTHON = Path(os.environ.get("CUDA_PYTHON", ROOT / ".venv-cuda/bin/python"))
SCRIPTS = PROGRAMS / "cuda"
ENERGY_ERROR = {"h100": 0.01, "geforce": 0.03}


@cache
def real_gpu_count():
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0
    return pynvml.nvmlDeviceGetCount()


@dataclass(frozen=True)
class Truth:
    """What the rig's GPUs did while the script's processes ran."""

    energy_J: float  # of the GPUs that had a context
    idle_s: float  # their mean
    busy_s: float
    contexts: list[int]  # the GPUs that had one
    idle_W: float  # of those together
    spinning_s: float = 0.0  # their mean, in collectives and with no kernel beside

    @classmethod
    def read(cls, path, output):
        """A lone process has all the GPUs that it used, and a rank has its own."""
        rig = json.loads(path.read_text())
        lifetimes = {told["local_rank"]: told for told in map(json.loads, re.findall(r"LIFETIME (.*)", output))}
        used = [index for index, gpu in enumerate(rig["gpus"]) if gpu["contexts"]]
        idle_W = sum(rig["gpus"][index]["idle_W"] for index in used)
        if not lifetimes:
            spins_s = [rig["gpus"][index]["busy_s"] - rig["gpus"][index]["compute_s"] for index in used]
            return cls(np.nan, np.nan, np.nan, used, idle_W, sum(spins_s) / max(len(used), 1))
        energies_J, busy_s, idle_s = [], [], []
        for index in used:
            gpu, lifetime = rig["gpus"][index], lifetimes[index if len(lifetimes) > 1 else 0]
            first, last = (round((lifetime[end] - rig["unix_origin"]) / rig["bin_s"]) for end in ("began", "ended"))
            compute_s, collective_s, above_idle_J = np.reshape(gpu["bins"][first:last], (-1, 3)).T
            duration_s = lifetime["ended"] - lifetime["began"]
            energies_J.append(above_idle_J.sum() + gpu["idle_W"] * duration_s)
            busy_s.append(np.minimum(compute_s + collective_s, rig["bin_s"]).sum())
            idle_s.append(duration_s - busy_s[-1])
        return cls(sum(energies_J), np.mean(idle_s), np.mean(busy_s), used, idle_W)


@dataclass(frozen=True)
class CudaJob:
    """A job that has ended. On real GPUs there is no `truth`."""

    lab: Lab
    process: Process
    truth: Truth | None

    @cached_property
    def summary(self):
        return self.lab.summary()

    @property
    def kinds(self):
        return [finding.kind for finding in self.summary.findings]


class CudaLab:
    def __init__(self, lab):
        if not PYTHON.exists() or platform.machine() != "x86_64":
            stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
            stop("needs the CUDA build of torch on x86-64, which `make test` installs")
        self._lab = lab
        del lab.env["CUDA_VISIBLE_DEVICES"]
        lab.env["PATH"] = f"{PYTHON.parent}{os.pathsep}{lab.env['PATH']}"
        lab.env["PYTHONPATH"] += f"{os.pathsep}{SCRIPTS}"
        lab.env["TORCHINDUCTOR_CACHE_DIR"] = str(lab.folder / "inductor")
        lab.env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        lab.env["ITWIN_PROFILE_START_TIMEOUT"] = "60"

    def python(self, *arguments, card="h100", gpus=1, speed=1.0, exit_code=0, **env):
        truth_file = self._lab.folder / "truth.json"
        if real_gpu_count() < gpus:
            require_program("cc")
            require_program("nm")
            options = ["--card", card, "--gpus", gpus, "--speed", speed, "--truth", truth_file]
            rig = [PYTHON, ROOT / "tests/simcuda/simcuda.py", *options, "--"]
        elif card == "h100":
            rig, env = [], {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))), **env}
        else:
            pytest.skip("the other case of this test runs on the real GPU")
        process = self._lab.spawn(*rig, PYTHON, *arguments, **env).finish(exit_code)
        return CudaJob(self._lab, process, Truth.read(truth_file, process.stdout) if rig else None)

    def run(self, script, *arguments, ranks=1, **options):
        """`itwin-profile run` on a script of `tests/programs/cuda`."""
        launcher = ["--", PYTHON, *torchrun(ranks)] if ranks > 1 else []
        return self.python(
            "-m", "itwin_profile", "run", "--offline", *launcher, SCRIPTS / script, *arguments, **options
        )


def torchrun(ranks):
    return [
        "-m",
        "torch.distributed.run",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
        "--nproc-per-node",
        ranks,
    ]
