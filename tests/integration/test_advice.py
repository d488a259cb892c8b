"""An unedited loop gets its steps, a diagnosis and a forecast, and `compare` proves the gain."""

import json

import pytest

from tests.support import traces
from tests.support.advice import PAIRS, run_pair
from tests.support.lab import PROGRAMS, ROOT, line_of


def test_steps_and_samples_are_exact_and_nothing_else_changes(lab):
    lab.gpus()
    told = lab.run_program("advice/loops.py").told
    assert len(told) == 20
    assert {name: counted for name, (counted, _) in told.items()} == {name: right for name, (_, right) in told.items()}


@pytest.mark.parametrize(
    "name",
    [
        "input_bound",
        pytest.param("slow_workers", marks=pytest.mark.long),
        "sync_bound",
        pytest.param("host_bound", marks=pytest.mark.long),
        pytest.param("gc_pauses", marks=pytest.mark.long),
    ],
)
def test_the_finding_goes_away_and_its_forecast_comes_true(lab, name):
    lab.gpus()
    slow, mended = run_pair(lab, name, seconds=10)
    found = slow.findings[0]
    assert (found.kind, PAIRS[name] in [each.kind for each in mended.findings]) == (PAIRS[name], False)
    assert found.expected_speedup == pytest.approx(mended.steady.steps_per_s / slow.steady.steps_per_s, rel=0.25)
    assert sum(each.seconds for each in slow.findings) <= slow.duration_s
    marker = {"sync_bound": "# the wait", "host_bound": "# the host's line", "gc_pauses": None}.get(
        name, "# the slow line"
    )
    assert marker is None or found.location == line_of("advice/pairs.py", marker)
    assert found.source in found.message
    said = lab.cli("compare", "slow", "mended", "--per", "step", "--max-slowdown", 0).stdout
    assert f"The finding {found.kind} is gone in mended. Its forecast was" in said
    assert (
        "longer per step"
        in lab.cli("compare", "mended", "slow", "--per", "step", "--max-slowdown", 5, exit_code=1).stderr
    )


@pytest.mark.long
def test_the_slow_line_of_a_spawned_worker_is_named_and_the_job_run_has_the_rates(lab, server):
    lab.gpus()
    words = [
        "--experiment-name",
        lab.env["EXPERIMENT"],
        PROGRAMS / "advice/pairs.py",
        "slow_spawned_workers",
        "slow",
        8,
    ]
    steps = int(lab.cli("run", *words).stdout.split()[0])
    summary, metrics = lab.summary(), server.job().data.metrics
    assert (summary.steps, summary.samples) == (steps, 4 * steps)
    assert metrics["job_samples_per_s"] == pytest.approx(summary.steady.samples_per_s) == pytest.approx(40, rel=0.1)
    assert {"job_step_time_s", "job_energy_per_sample_J"} <= metrics.keys()
    (found,) = [each for each in summary.findings if each.kind == "input_bound"]
    assert f"{line_of('advice/pairs.py', '# the slow line')}: `time.sleep(self.seconds / 4)`" in found.message
    assert {each.cause for each in summary.idle if each.seconds > 0.5} == {"start-up", "data loading"}


@pytest.mark.parametrize("name", ["recompiling", "slow_startup"])
def test_other_kinds_are_found(lab, name):
    lab.gpus()
    lab.cli("run", "--offline", PROGRAMS / "advice/pairs.py", name, "slow", 6)
    assert name in [each.kind for each in lab.summary().findings]


def test_a_real_launch_bound_job(lab):
    lab.gpus()
    truth = json.loads(
        lab.cli(
            "run", "--offline", ROOT / "tests/simgpu/replay.py", traces.trace_path("steps_launch_bound.csv"), 15
        ).stdout
    )
    summary = lab.summary()
    assert (summary.findings[0].kind, summary.steps) == ("launch_bound", truth["steps"])
    assert summary.steady.step_time_s == pytest.approx(0.222, rel=0.05)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.long)])
def test_short_runs_of_plain_python_do_not_count_for_the_torch_call_after_them(lab, workers):
    lab.gpus()
    told = lab.run_program("advice/plain_python.py", workers).told
    assert told == {"location": line_of("advice/plain_python.py", "# the slow line"), "switch_interval_s": 0.005}


@pytest.mark.parametrize(("card", "seed"), [("h100", 0), ("geforce", 5)])
def test_a_healthy_job_gets_no_finding(lab, card, seed):
    lab.gpus(card=card)
    lab.cli("run", "--offline", PROGRAMS / "advice/healthy.py", seed, 8)
    assert lab.summary().findings == []
