"""Runs the slow and the mended job of `programs/advice/pairs.py`."""

from tests.support.lab import PROGRAMS

KINDS = ("input_bound", "checkpoint_bound", "sync_bound", "host_bound", "launch_bound", "gc_pauses", "recompiling")
KINDS += ("straggler", "throttled", "slow_startup")
PAIRS = {**dict(zip(KINDS, KINDS, strict=True)), "slow_workers": "input_bound"}


def run_pair(lab, name, seconds):
    launcher = ["--nproc-per-node", 2] * (name == "straggler")
    for state in ("slow", "mended"):
        lab.cli("run", "--offline", "--job-id", state, *launcher, PROGRAMS / "advice/pairs.py", name, state, seconds)
    return [lab.summary(lab.savedir / state) for state in ("slow", "mended")]
