"""python -m benchmarks.endings [JOBS] [--first SEED]: planted endings on simulated CUDA, and what we say of each.

With `--flight-records FOLDER`, the hangs in `tests/attribution/unit/fr_traces` of NVIDIA/nvidia-resiliency-ext instead.
"""

import argparse
import pickle
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.bench import new_lab, print_table
from itwin_profile.analysis.hangs import culprits_by_collectives
from itwin_profile.monitor.collectives import count_collectives
from tests.support.endings import Planted


class PlainUnpickler(pickle.Unpickler):
    """Loads lists, dicts, numbers and text, and no class or function."""

    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def judge(root, seed):
    planted = Planted.draw(seed)
    with new_lab(root) as lab:
        try:
            ending = planted.run(lab, on_cuda=True)[1].ending
        except AssertionError:  # No warning came.
            ending = None
    said = (ending.kind, ending.rank, ending.location) if ending else (None, None, None)
    verdict = (
        "right" if said == planted.truth else "withheld or partly" if said[1] in (None, planted.rank) else "wrong rank"
    )
    print(seed, planted, verdict, "" if verdict == "right" else f"{lab.folder.name} {ending}", flush=True)
    return verdict


def name_culprits(folder):
    rows = []
    for hang in sorted(path for path in folder.iterdir() if any(path.glob("_dump_*"))):
        ranks = {}
        for path in hang.glob("_dump_*"):
            with path.open("rb") as file:
                ranks[int(path.name.rpartition("_")[2])] = count_collectives(PlainUnpickler(file).load(), {})
        rows.append([hang.name, len(ranks), culprits_by_collectives(ranks)])
    print_table(["Hang", "Dumps", "Ranks that we name"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="?", default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--flight-records", type=Path)
    options = parser.parse_args()
    if options.flight_records:
        return name_culprits(options.flight_records)
    seeds = range(options.first, options.first + options.jobs)
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(2) as pool:
        verdicts = Counter(pool.map(lambda seed: judge(Path(root), seed), seeds))
    return print_table(["Verdict", "Jobs"], verdicts.items())


if __name__ == "__main__":
    main()
