"""python -m benchmarks.scorecard SOURCES [--held-out] [--scripts NAME ...] [--cards CARD ...]

SOURCES is a folder for the public repositories, which are cloned into it if they are missing. The CUDA environment also
needs benchmarks/scorecard/requirements.txt.
"""

import argparse
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import print_table
from benchmarks.scorecard import jobs
from benchmarks.scorecard.faults import AUTOCAST, FAULTS, SLOWER
from benchmarks.scorecard.scripts import SCRIPTS
from itwin_profile.analysis.comparison import compare, failed_gates

FAULTS_PER_JOB = 6
FAULT_SIZES = (1.6, 3.0)  # in healthy steps. A smaller fault may hide behind the queued kernels.
FORECAST_ERROR = 0.25
GATE_PERCENT = 3
SLOWER_SHARE = 0.06


class Score(NamedTuple):
    verdict: str  # right, withheld or wrong; for a healthy job, clean or wrong; for a gate, right or wrong
    forecast_error: float | None = None


def score_script(root, sources, name, card, only):
    """Yields what was scored, and its score."""
    script, draw = SCRIPTS[name], random.Random(f"{name} {card}")
    run = partial(jobs.run, root, sources, script, card)
    healthy = run()
    say = partial(_say, name, card)
    yield say("healthy", Score("wrong" if _findings(healthy) else "clean"), healthy)
    if card == "h100":  # The rig computes at that card's rates, whichever it shows.
        yield from _score_opportunities(healthy, run, say)
    faults = [fault for fault, each in FAULTS.items() if script.workers or not each.needs_loader]
    for fault_name in [fault for fault in only or draw.sample(faults, FAULTS_PER_JOB) if fault in faults]:
        fault, seconds = FAULTS[fault_name], healthy.step_s * draw.uniform(*FAULT_SIZES)
        if fault.needs_loader:
            seconds *= int(script.workers[-1])
        planted = run(fault, seconds)
        yield say("fault", _score(planted, healthy, fault, partial(run, seconds=seconds)), planted, fault_name)
    if not only:
        for kind, other in (("repeat", run()), ("slower", run(SLOWER, SLOWER_SHARE * healthy.step_s))):
            failures = failed_gates(compare([("a", healthy.summary), ("b", other.summary)]), None, None, GATE_PERCENT)
            verdict = "right" if bool(failures) == (kind == "slower") else "wrong"
            yield say(kind, Score(verdict), other, f"truly {other.step_s / healthy.step_s - 1:+.1%}; {failures}")


def _score_opportunities(healthy, run, say):
    """The scripts' own. Autocast is the one change that can be made in any of them."""
    for found in (each for each in healthy.summary.opportunities if each.kind == "full_precision"):
        mended = run(AUTOCAST)
        gain = healthy.step_s / mended.step_s
        is_gone = found.kind not in {each.kind for each in mended.summary.opportunities}
        verdict = "right" if is_gone and found.min_speedup <= gain <= found.max_speedup else "wrong"
        yield say(
            "opportunity", Score(verdict), mended, f"{found.min_speedup:.2f} < {gain:.2f} < {found.max_speedup:.2f}"
        )


def _score(planted, healthy, fault, run):
    top = next(iter(_findings(planted)), None)
    if top is None or top.kind == "unexplained_idle":
        return Score("withheld")
    if top.kind not in fault.kinds or top.location != planted.planted_at:
        return Score("wrong")
    if top.expected_speedup is None:
        return Score("right")
    if fault.needs_loader and top.edit:
        mended = run(fault, workers=int(top.edit.split(",")[0].removeprefix("num_workers=")))
    else:
        mended = run(fault.mended) if fault.mended else healthy
    return Score("right", top.expected_speedup / (planted.step_s / mended.step_s) - 1)


def _findings(result):
    """In a job of seconds, the start-up is truly long."""
    return [finding for finding in result.summary.findings if finding.kind != "slow_startup"]


def _say(name, card, kind, score, result, detail=""):
    found = [f"{each.kind} at {each.location}" for each in _findings(result)]
    found += [f"+{each.kind}" for each in result.summary.opportunities]
    error = "" if score.forecast_error is None else f"forecast {score.forecast_error:+.0%}"
    steady = result.summary.steady
    pace = f"{result.step_s * 1e3:.0f} ms, {steady.gpu_utilization_percent:.0f}% busy" if steady else "no steady state"
    words = [name, card, kind, detail, score.verdict.upper(), error, f"({pace})", *found]
    print(" ".join(filter(None, words)) + "\n", end="", flush=True)  # in one write, since two threads print
    return kind, score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("--held-out", action="store_true", help="score the scripts that were not developed on")
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS)
    parser.add_argument("--cards", nargs="+", default=["h100", "geforce"])
    parser.add_argument("--faults", nargs="+", help="only these, and no gates")
    options = parser.parse_args()
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", WANDB_MODE="offline")
    names = options.scripts or [name for name, script in SCRIPTS.items() if script.is_held_out == options.held_out]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(2) as pool:  # The jobs mostly sleep.
        runs = [
            score_script(Path(root), options.sources.resolve(), name, card, options.faults)
            for name in names
            for card in options.cards
        ]
        scores = [score for future in [pool.submit(list, each) for each in runs] for score in future.result()]
    rows = []
    for kind in ("fault", "healthy", "repeat", "slower", "opportunity"):
        verdicts = [score.verdict for each, score in scores if each == kind]
        rows.append([kind, len(verdicts), *(verdicts.count(name) for name in ("right", "clean", "withheld", "wrong"))])
    print_table(["Jobs", "Count", "Right", "Clean", "Withheld", "Wrong"], rows)
    errors = [abs(score.forecast_error) for _, score in scores if score.forecast_error is not None]
    print(
        f"{sum(error <= FORECAST_ERROR for error in errors)} of {len(errors)} forecasts are within {FORECAST_ERROR:.0%}"
    )


if __name__ == "__main__":
    main()
