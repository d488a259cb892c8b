"""python -m benchmarks.opportunities SOURCES: nanoGPT led by our advice, and the tutorial's trial.

SOURCES is as for the scorecard. `make test-long` holds each kind's range against its gain.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.bench import new_lab, print_table
from benchmarks.scorecard import jobs
from benchmarks.scorecard.scripts import SCRIPTS
from tests.support.lab import ROOT

_GPT_2 = "--dataset=text --batch_size=12 --gradient_accumulation_steps=4 --eval_iters=1"
_SETTINGS = [
    "--dtype=float32 --compile=False",
    "--dtype=bfloat16 --compile=False",
    "--dtype=bfloat16 --compile=True --n_layer=2",  # Compiling twelve layers takes minutes on two cores.
]


def nanogpt(root, sources):
    rows = []
    for settings in _SETTINGS:
        script = SCRIPTS["nanogpt"]._replace(speed=1.0, arguments=f"{_GPT_2} {settings}")
        result = jobs.run(root, sources, script, "h100")
        said = [each.message for each in (*result.summary.opportunities, *result.summary.findings)]
        rows.append([settings, f"{1e3 * result.step_s:.0f} ms", " ".join(said) or "nothing"])
    print_table(["nanoGPT", "A step", "What we say"], rows)


def tutorial(root):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[1]
    with new_lab(root) as lab:
        lab.write("before.py", script)
        lab.write("after.py", script.replace("batch_size=32", "batch_size=32, num_workers=8, persistent_workers=True"))
        gains = json.loads(lab.cli("trial", "--json", "--", "python", "before.py").stdout)["changes"]
        rates = []
        for name in ("before.py", "after.py"):
            lab.cli("run", "--offline", "--backend", "demo", name)
            rates.append(lab.summary().steady.samples_per_s)
    rows = [[f"trial: {gain['change']}", f"{gain['speedup']:.2f} +/- {gain['noise']:.2f}"] for gain in gains]
    print_table(["The tutorial", "Gain"], [*rows, ["the edit itself", f"{rates[1] / rates[0]:.2f}"]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        nanogpt(Path(folder), Path(sys.argv[1]).resolve())
        tutorial(Path(folder))
