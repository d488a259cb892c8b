"""Public recordings of real GPUs. They are not ours to ship, so whatever needs them skips without them."""

import csv
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("GPU_TRACES") or Path(__file__).resolve().parents[3] / "shared/traces")


def trace_path(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"needs the public recording {name}; tests/simgpu/README.md says where it is from")
    return FOLDER / name


def read_trace(name):
    with trace_path(name).open() as file:
        return list(csv.DictReader(file, skipinitialspace=True))
