#!/usr/bin/env python3
"""Simulated GPUs that the unmodified CUDA build of torch can use, with known true busy time and energy.

    python simcuda.py [--card h100] [--gpus 2] [--speed 0.25] [--truth FILE] -- COMMAND...

README.md says what is modelled.
"""

from __future__ import annotations

import argparse
import ctypes
import fcntl
import hashlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIMGPU = HERE.parent / "simgpu"
sys.path.insert(0, str(SIMGPU))

import simgpu  # noqa: E402

MAX_GPUS = 8
# The wheels lack this header of nvcc's, and plain C needs none of what it defines.
HOST_DEFINES = "#define __device_builtin__\n#define __builtin_align__(n)\n#define __align__(n)\n#define CUDARTAPI\n"
# torch asks NVML for this old call when memory runs out, and pynvml does not name it.
NO_PROCESSES = "int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return *count = 0; }\n"
STUB = '__attribute__((weak)) int {0}(void) {{ dprintf(2, "simcuda: {0} is not modelled\\n"); return {1}; }}\n'


class Shared(ctypes.Structure):
    """As in timeline.h. A bin holds the seconds of compute, the seconds of collectives, and the joules above idle."""

    _fields_ = [
        ("origin", ctypes.c_double),
        ("bin_s", ctypes.c_double),
        ("rest", ctypes.c_char * 112),
        ("bins", ctypes.c_double * 3 * simgpu.MAX_STEPS * MAX_GPUS),
    ]


def build() -> Path:
    """Compile both drivers for this environment's torch, once. Returns their folder."""
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin).parent if spec and spec.origin else Path()
    headers = torch.parent / "nvidia/cu13/include"
    if not (headers / "cuda.h").exists():
        raise SystemExit("simcuda: this Python needs a CUDA 13 build of torch, from pip")
    sources = [*sorted(HERE.glob("*.[ch]")), *sorted(SIMGPU.glob("*.[ch]")), Path(__file__), torch / "version.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = Path(sys.prefix, "simcuda", digest)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests start side by side.
        if not (folder / "libcuda.so.1").exists():
            build_nvml(folder)
            build_cuda(folder, torch, headers)
    return folder


def build_nvml(folder: Path) -> None:
    simgpu.build("nvidia", folder)
    (folder / "oom.c").write_text(NO_PROCESSES)
    sources = [SIMGPU / "nvml.c", folder / "stubs.c", folder / "oom.c"]
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", folder / "libnvidia-ml.so.1", *sources], check=True)


def build_cuda(folder: Path, torch: Path, headers: Path) -> None:
    (folder / "crt").mkdir(exist_ok=True)
    (folder / "crt/host_defines.h").write_text(HOST_DEFINES)
    imports = subprocess.check_output(["nm", "-Du", *torch.glob("lib/*.so")], text=True)
    names = re.findall(r" ((?:cuda|cublas|cudnn|nccl|cu)[A-Z]\w+)", imports)
    names += re.findall(r"CUresult CUDAAPI (cu\w+)", (headers / "cuda.h").read_text())
    names = [name for name in set(names) if not re.search(r"Get(\w*Version|\w*Error\w*|Property)$|^cuFile", name)]
    stubs = (STUB.format(name, 5 if name.startswith("nccl") else 801) for name in names)
    (folder / "cuda_stubs.c").write_text("#include <stdio.h>\n" + "".join(stubs))
    flags = ["-shared", "-fPIC", "-O2", "-pthread", "-Wl,-soname,libcuda.so.1"]
    flags += [f"-I{folder}", f"-I{headers}", f"-I{SIMGPU}"]
    sources = [HERE / "simcuda.c", folder / "cuda_stubs.c"]
    subprocess.run(["cc", *flags, "-o", folder / "new.so", *sources, "-lm", "-ldl"], check=True)
    (folder / "new.so").rename(folder / "libcuda.so.1")


def truth(boards: list[simgpu.Board], shared: Shared, contexts: Path) -> dict[str, object]:
    """Each GPU's totals and bins. Bin i starts at the `time.monotonic()` instant origin + i * bin_s."""
    end, made = time.monotonic(), [line.split() for line in contexts.read_text().splitlines()]
    gpus = []
    for index, board in enumerate(boards):
        bins = [list(each) for each in shared.bins[index][: board.steps - 1]]
        gpus.append(
            {
                "compute_s": sum(min(each[0], shared.bin_s) for each in bins),
                "busy_s": sum(min(each[0] + each[1], shared.bin_s) for each in bins),
                "energy_J": board.joules_at(end) - board.joules_at(shared.origin),
                "idle_W": board.card.idle_watts,
                "contexts": [
                    {"pid": int(pid), "rank": rank, "call": call} for gpu, pid, rank, call in made if int(gpu) == index
                ],
                "bins": bins,
            }
        )
    unix_origin = time.time() - time.monotonic() + shared.origin
    return {
        "origin": shared.origin,
        "unix_origin": unix_origin,
        "duration_s": end - shared.origin,
        "bin_s": shared.bin_s,
        "gpus": gpus,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=simgpu.CARDS, default="h100", help="whose sensors and power to use")
    parser.add_argument("--gpus", type=int, choices=range(1, MAX_GPUS + 1), default=1)
    parser.add_argument("--speed", type=float, default=1.0, help="of the GPU, as a multiple of an H100's")
    parser.add_argument("--bin-ms", type=float, default=2.0, help=f"the timeline holds {simgpu.MAX_STEPS} bins")
    parser.add_argument("--truth", type=Path, help="a JSON file for the true timeline and the contexts")
    parser.add_argument("command", nargs="+")
    options, built = parser.parse_args(), build()
    with (
        simgpu.rig(options.gpus, built=built, card=options.card) as (boards, env),
        tempfile.TemporaryDirectory() as state,
    ):
        os.environ["SIMCUDA_STATE"] = env["SIMCUDA_STATE"] = state
        env["LD_PRELOAD"] = os.pathsep.join(filter(None, [str(built / "libcuda.so.1"), env.get("LD_PRELOAD")]))
        env |= {
            "TORCH_CUDNN_V8_API_DISABLED": "1",
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
            "TRITON_LIBCUDA_PATH": str(built),
        }
        (contexts := Path(state, "contexts")).touch()
        shared, create = ctypes.POINTER(Shared)(), ctypes.CDLL(str(built / "libcuda.so.1")).simcuda_create
        create(ctypes.c_double(options.bin_ms / 1e3), ctypes.c_double(options.speed), ctypes.byref(shared))
        for board in boards:
            board.memory_used = 0
        process = subprocess.Popen(options.command, env=env)
        while process.poll() is None:
            time.sleep(0.1)
            for board in boards:  # The driver lists a process until it has gone.
                for field in ("pid", "other_pid"):
                    if getattr(board, field) and not Path(f"/proc/{getattr(board, field)}").exists():
                        setattr(board, field, 0)
        found = truth(boards, shared.contents, contexts)
    if options.truth:
        options.truth.write_text(json.dumps(found))
    for index, gpu in enumerate(found["gpus"]):
        made = ", ".join("pid {pid} rank {rank} by {call}".format(**each) for each in gpu["contexts"]) or "none"
        totals = "busy {busy_s:.2f} s, computing {compute_s:.2f} s, {energy_J:,.0f} J".format(**gpu)
        print(f"simcuda: GPU {index} in {found['duration_s']:.1f} s: {totals}; contexts: {made}", file=sys.stderr)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
