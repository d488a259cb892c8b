"""That healthy jobs get no finding, on each card."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import new_lab, print_table
from benchmarks.cards import CARDS
from tests.support import traces
from tests.support.lab import PROGRAMS, ROOT


def kinds(summary):
    return ", ".join(each.kind for each in summary.findings) or "none"


def replay(root, card, name):
    return measure(root, card, ROOT / "tests/simgpu/replay.py", traces.FOLDER / f"steps_{name}.csv", 30)


def measure(root, card, *words):
    with new_lab(root) as lab:
        lab.gpus(card=card)
        lab.cli("run", "--offline", *words, OMP_NUM_THREADS=1)
        return lab.summary()


def healthy(root, server, repeats):
    """The jobs mostly sleep, so two run at once."""

    def findings(card):
        jobs = [measure(root, card, PROGRAMS / "advice/healthy.py", seed, 12) for seed in range(10)]
        real = kinds(replay(root, card, "healthy")) if (traces.FOLDER / "steps_healthy.csv").exists() else "not run"
        found = [f"{seed}: {kinds(job)}" for seed, job in enumerate(jobs) if job.findings]
        return [card, "; ".join(found) or "none", real]

    with ThreadPoolExecutor(2) as pool:
        print_table(["Card", "Findings on ten healthy jobs", "On a real healthy step"], list(pool.map(findings, CARDS)))
