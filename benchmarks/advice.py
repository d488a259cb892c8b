"""Whether findings go away when their advice is followed, how near their forecasts come, and that healthy jobs get none."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import new_lab, print_table
from benchmarks.cards import CARDS
from tests.support import traces
from tests.support.advice import PAIRS, run_pair
from tests.support.lab import PROGRAMS, ROOT

_SECONDS = 20


def forecasts(root, server, repeats):
    rows = []
    for name, kind in PAIRS.items():
        with new_lab(root) as lab:
            lab.gpus(2 if kind == "straggler" else 1)
            rows.append(row(name, kind, *run_pair(lab, name, 8 if name == "slow_startup" else _SECONDS)))
    if (traces.FOLDER / "steps_input_fixed.csv").exists():
        pair = [replay(root, "h100", name) for name in ("input_bound", "input_fixed")]
        rows.append(row("ResNet-50 on a V100, replayed", "input_bound", *pair))
    print_table(["Job", "Finding", "Forecast", "Gain", "Error", "Findings once mended"], rows)


def row(name, kind, slow, mended):
    found = next((each for each in slow.findings if each.kind == kind), None)
    forecast, gain = found and found.expected_speedup, mended.steady.steps_per_s / slow.steady.steps_per_s
    figures = (
        [f"{forecast:.2f}", f"{gain:.2f}", f"{forecast / gain - 1:+.0%}"] if forecast else ["none", f"{gain:.2f}", ""]
    )
    return [name, kind if found else f"MISSED ({kinds(slow)})", *figures, kinds(mended)]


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
