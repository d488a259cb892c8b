"""What the benchmarks share: a lab, a tracker, and tables."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.support.lab import Lab
from tests.support.trackers import FaultyProxy


@contextmanager
def new_lab(root, server=None):
    """With `server`, the lab's tracker is a proxy of its own in front of it."""
    lab = Lab(Path(tempfile.mkdtemp(dir=root)), root)
    lab.env.update(HOME=str(lab.folder), CODECARBON_ALLOW_MULTIPLE_RUNS="true")
    lab.proxy = FaultyProxy(server.port) if server else None
    if lab.proxy:
        lab.env["MLFLOW_TRACKING_URI"] = lab.proxy.uri
    try:
        yield lab
    finally:
        lab.close()
        if lab.proxy:
            lab.proxy.close()


def start_job(lab, tool, seconds, seed=0):
    return lab.spawn(sys.executable, "-m", "benchmarks.job", tool, seconds, seed, CUDA_VISIBLE_DEVICES=0)


def spread(values, digits=2):
    """The median, and the range."""
    known = [value for value in values if value is not None]
    if not known:
        return "none"
    return f"{median(known):.{digits}f} ({min(known):.{digits}f} to {max(known):.{digits}f})"


def print_table(columns, rows):
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
