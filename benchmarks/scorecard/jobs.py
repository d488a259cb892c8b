"""Edits a public script, and runs it under `itwin-profile run` on simulated CUDA."""

import json
import random
import re
import shutil
import subprocess
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.bench import new_lab
from benchmarks.scorecard.faults import MARK, Fault
from benchmarks.scorecard.scripts import COMMITS, Script
from itwin_profile.analysis.results import Summary
from tests.support.cuda import CudaLab

STAND_INS = Path(__file__).parent / "stand_ins"
SECONDS = 8


class Result(NamedTuple):
    summary: Summary
    step_s: float  # as the script itself has timed it
    planted_at: str | None


def checkout(sources, repository):
    folder = sources / repository.partition("/")[2]
    if not folder.exists():
        subprocess.run(["git", "clone", "--quiet", f"https://github.com/{repository}", folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", COMMITS[repository]], check=True)
    return folder


def run(root, sources, script: Script, card, fault: Fault | None = None, seconds=0.0, workers=None):
    """`seconds` is the fault's size, and `workers` what the advice asks for."""
    with new_lab(root) as lab:
        top = checkout(sources, script.repository)
        folder = (top / script.path).parent
        shutil.copytree(folder, lab.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))
        _write_data(lab.folder)
        text = _edited(_read(top / script.path), script, fault or Fault(()), seconds, workers)
        path = lab.write(Path(script.path).with_suffix(".py").name, text)
        cuda = CudaLab(lab)
        lab.env["PYTHONPATH"] = f"{STAND_INS}:{lab.env['PYTHONPATH']}:{top}"
        options = {"PLANTING_SECONDS": SECONDS, "PLANTING_SPEED": script.speed, "OMP_NUM_THREADS": 1}
        job = cuda.run(path, *script.arguments.split(), card=card, speed=script.speed, **options)
        marked = STAND_INS / "torchvision/datasets.py" if fault and fault.needs_loader else path
        lines = [number for number, line in enumerate(marked.read_text().splitlines(), 1) if line.endswith(MARK)]
        return Result(job.summary, job.process.told["step_s"], f"{marked.name}:{lines[0]}" if lines else None)


def _read(path):
    if path.suffix != ".ipynb":
        return path.read_text()
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    return "\n".join(line.rstrip("\n") for cell in cells for line in cell["source"] if not line.startswith("%"))


def _edited(text, script, fault, seconds, workers):
    for old, new in script.edits:
        assert old in text, f"{script.path} lacks {old}"
        text = text.replace(old, new)
    if workers:
        text = text.replace(script.workers, re.sub(r"\d+$", str(workers), script.workers), 1)
    set_up, in_step = (code.replace("{s}", f"{seconds:.4f}") for code in (fault.set_up, fault.in_step))
    step = re.search(rf"^([ \t]*){re.escape(script.step)}\n", text, re.MULTILINE)
    text = text[: step.end()] + textwrap.indent(f"{in_step}\nplanting.end_of_step()\n", step[1]) + text[step.end() :]
    text = text.replace("from __future__ import print_function", "")
    return f"import planting, torch\n{set_up}\n{text}"


def _write_data(folder):
    """Made-up words, for the language models."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=draw.randint(3, 9))) for _ in range(2000)]
    for place in ("text", "data/text"):
        (folder / place).mkdir(parents=True, exist_ok=True)
    for name, count in (("train", 100_000), ("valid", 500), ("test", 500)):
        (folder / f"text/{name}.txt").write_text("\n".join(draw.choices(words, k=count)))
    for name in ("train", "val"):
        np.zeros(100_000, np.uint16).tofile(folder / f"data/text/{name}.bin")
