"""Accuracy on each card model, on cards of drawn shapes, and on real training steps."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import new_lab, print_table, spread
from benchmarks.peers import measure
from tests.support import traces
from tests.support.fake_clock import Job, Run, draw_card, draw_steps
from tests.support.lab import ROOT

CARDS = ("h100", "a100", "v100", "geforce")
DRAWN = range(2000, 2200)  # Not the seeds of the tests.


def energy(root, server, repeats):
    """The jobs mostly sleep, so those on the four cards run at once."""
    with ThreadPoolExecutor(len(CARDS)) as pool:
        runs = [
            list(pool.map(lambda card, seed=seed: measure(root, server, "itwin_profile", 30, seed, card), CARDS))
            for seed in range(repeats)
        ]
    titles = {
        "Energy error, %": "error_percent",
        "Lost from the counter, %": "lost_percent",
        "Steady CPU, % of a core": "cpu_percent",
    }
    print_table(
        ["", *CARDS],
        [
            [title, *(spread([told[key] for told in own]) for own in zip(*runs, strict=True))]
            for title, key in titles.items()
        ],
    )
    close = in_range = 0
    for seed in DRAWN:
        run = Run(tempfile.mkdtemp(dir=root), Job(draw_card(seed)).bursts(30, seed), seed)
        is_close = abs(run.gpu.energy_J / run.job.true_J - 1) <= 0.03
        close, in_range = (
            close + is_close,
            in_range + (not is_close and run.gpu.min_energy_J <= run.job.true_J <= run.gpu.max_energy_J),
        )
    print(f"Of {len(DRAWN)} drawn cards, {close} are within 3%, and {in_range} more have the truth in their range.\n")


def idle_causes(root, server, repeats):
    print_table(
        ["Card", "CUDA events", "Ranges that hold the truth", "Input-bound jobs found", "False `input_bound`"],
        [drawn_steps(root, card, has_events) for has_events in (True, False) for card in ("h100", "geforce")],
    )
    names = [
        name for name in ("input_bound", "input_fixed", "healthy") if (traces.FOLDER / f"steps_{name}.csv").exists()
    ]
    rows = []
    for name in names:
        with ThreadPoolExecutor(2) as pool:
            runs = {
                card: [pool.submit(replay, root, card, name) for _ in range(repeats)] for card in ("h100", "geforce")
            }
        for card, own in runs.items():
            true_s, found_s, kinds = zip(*(each.result() for each in own), strict=True)
            rows.append(
                [name, card, f"{true_s[0]:.1f}", spread(found_s, 1), ", ".join(each or "none" for each in kinds)]
            )
    print_table(["Real step", "Card", "Idle in loading, s", "Found, s", "Findings of each run"], rows)


def drawn_steps(root, card, has_events):
    holds, advice = [], []
    for seed in DRAWN:
        run = Run(
            tempfile.mkdtemp(dir=root),
            draw_steps(card, seed, (32, 0, 0) if has_events else None),
            seed,
            has_events=has_events,
        )
        holds += [
            each.min_seconds <= run.job.idle_s[each.cause] + 1e-3 <= each.max_seconds for each in run.summary.idle
        ]
        advice.append(
            (run.job.idle_s["data loading"] / 30, any(each.kind == "input_bound" for each in run.summary.findings))
        )
    bound, free = [found for share, found in advice if share > 0.12], [found for share, found in advice if share < 0.05]
    return [card, "Yes" if has_events else "No", *(f"{sum(each)} of {len(each)}" for each in (holds, bound, free))]


def replay(root, card, name):
    with new_lab(root) as lab:
        lab.gpus(card=card)
        truth = json.loads(
            lab.cli("run", "--offline", ROOT / "tests/simgpu/replay.py", traces.FOLDER / f"steps_{name}.csv", 30).stdout
        )
        summary = lab.summary()
    found_s = sum(each.seconds for each in summary.idle if each.cause == "data loading")
    return truth["idle_s"].get("loading", 0), found_s, " ".join(each.kind for each in summary.findings)
