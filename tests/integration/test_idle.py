"""Phases, idle causes and findings, with ordinary torch code that drives a simulated board."""

import re

import pytest

from tests.support.lab import line_of
from tests.support.waiting import wait_until

PLANTED = "idle/planted.py"


def planted(lab, work, steps, work_s, load_s, save_s, augment_s):
    lab.gpus()
    return lab.run_program(PLANTED, work, steps, work_s, load_s, save_s, augment_s).told, lab.summary()


def kinds(lab):
    return [finding.kind for finding in lab.summary().findings]


@pytest.mark.parametrize(
    "values",
    [
        {"steps": 5, "load_s": 1.3, "save_s": 0.8, "augment_s": 0.45, "work": "blocking", "work_s": 0.6},
        {"steps": 5, "load_s": 1.3, "save_s": 1.4, "augment_s": 0.45, "work": "queued", "work_s": 0.6},
        {"steps": 100, "load_s": 0.07, "save_s": 0.048, "augment_s": 0.03, "work": "blocking", "work_s": 0.065},
        {"steps": 100, "load_s": 0.07, "save_s": 0.113, "augment_s": 0.03, "work": "queued", "work_s": 0.065},
    ],
    ids=["long, blocking", "long, queued", "short, blocking", "short, queued"],
)
def test_planted_causes_come_in_order_at_their_lines(lab, values):
    true_s, summary = planted(lab, **values)
    marks = {"data loading": "# LOAD", "checkpointing": "# SAVE", "augment": "# AUGMENT"}
    assert [(cause.cause, cause.location) for cause in summary.idle[:3]] == [
        (name, line_of(PLANTED, mark)) for name, mark in marks.items()
    ]
    assert {cause.cause: cause.seconds for cause in summary.idle[:3]} == pytest.approx(true_s, rel=0.2)
    assert summary.idle[0].estimated == (values["steps"] == 100)
    assert summary.verdict.startswith("GPU idle")
    assert kinds(lab)[:2] == ["input_bound", "checkpoint_bound"]
    assert kinds(lab)[2:] in ([], ["host_bound"])  # `augment` is near the threshold.


def test_a_hidden_stall_is_not_blamed_for_an_exposed_one_in_the_same_step(lab):
    told, _ = planted(lab, "prefetching", steps=150, work_s=0.07, load_s=0.04, save_s=0, augment_s=0.037)
    assert (lab.summary().idle[0].cause, lab.summary().idle[0].seconds) == (
        "augment",
        pytest.approx(told["augment"], rel=0.25),
    )
    assert "input_bound" not in kinds(lab)


def test_slow_loading_hidden_behind_queued_work_is_healthy(lab):
    _, summary = planted(lab, "one step ahead", steps=30, work_s=0.2, load_s=0.1, save_s=0, augment_s=0)
    assert summary.time_spent[0].seconds > 2
    assert summary.findings == []
    assert summary.verdict.startswith("GPU busy")


@pytest.mark.parametrize("job", ["steady", "allocator_warming_up", "long_validation"])
def test_healthy_jobs_have_no_findings(lab, job):
    lab.gpus()
    lab.run_program("idle/jobs.py", job, ITWIN_PROFILE_STALL_TIMEOUT=2, ITWIN_PROFILE_PROBING_INTERVAL=0.25)
    assert kinds(lab) == []


@pytest.mark.parametrize(
    ("gpus", "job", "kind", "evidence"),
    [
        (1, "limit_lowered", "throttled", "a lowered power limit .* to 1200 MHz from 1980"),
        (1, "too_hot", "throttled", "heat"),
        (1, "leaking", "memory_growth", "full in"),
        (2, "busy", "unused_gpu", "GPU-a1"),
        (1, "asleep", "unused_gpu", "did no work"),
    ],
)
def test_each_trouble_has_its_finding(lab, gpus, job, kind, evidence):
    lab.gpus(gpus)
    lab.run_program("idle/jobs.py", job, ITWIN_PROFILE_PROBING_INTERVAL=0.25)
    (finding,) = lab.summary().findings
    assert finding.kind == kind
    assert re.search(evidence, finding.message)


def test_a_stall_is_announced_while_it_lasts_with_its_stack(lab):
    lab.gpus()
    trainer = lab.start_program("idle/hangs.py", ITWIN_PROFILE_STALL_TIMEOUT=2)
    wait_until(lambda: "stalled?" in trainer.stderr, "the warning")
    assert "in hang" in trainer.stderr
    lab.write("stop", "")
    trainer.finish()
    (finding,) = lab.summary().findings
    assert (finding.kind, any(line.endswith("in hang") for line in finding.stack)) == ("stalled", True)


def test_a_straggler_is_named_with_its_reason_although_the_waiting_gpu_reads_busy(lab):
    lab.gpus(2)
    lab.run_ranks("idle/straggler.py", 2)
    summary = lab.summary()
    (finding,) = [each for each in summary.findings if each.seconds]
    assert (finding.kind, finding.rank) == ("straggler", 1)
    assert f"more in tokenize ({line_of('idle/straggler.py', '# TOKENIZE')}" in finding.message
    assert summary.ranks[0].gpu_utilization_percent > 90
    assert summary.ranks[0].collective_s == pytest.approx(12 * 0.3, rel=0.25)


def test_logging_and_compilation_are_known_and_stack_sampling_can_be_switched_off(lab):
    lab.gpus()
    lab.run_program("idle/logs_and_compiles.py")
    assert {"logging", "compilation"} <= {cause.cause for cause in lab.summary().idle}
    assert lab.summary("off").idle == lab.summary("off").time_spent == []


def test_phases_get_their_energy_and_add_up(lab):
    lab.gpus()
    true_J = lab.run_program(
        "idle/phases.py", ITWIN_PROFILE_CARBON_INTENSITY=400, ITWIN_PROFILE_ELECTRICITY_PRICE=0.3, ITWIN_PROFILE_PUE=1.5
    ).told
    summary = lab.summary()
    phases = {each.name: each for each in summary.phases}
    assert {name: phases[name].gpu_energy_J for name in true_J} == pytest.approx(true_J, rel=0.03)
    assert sum(phases[name].gpu_energy_J for name in true_J) == pytest.approx(phases["epoch"].gpu_energy_J, rel=0.01)
    assert (phases["blink"].count, phases["blink"].gpu_energy_J, phases["blink"].path) == (5, None, "epoch/blink")
    assert "too short" in phases["blink"].reason
    assert [epoch.energy_per_sample_J for epoch in summary.epochs] == pytest.approx(
        [sum(true_J.values()) / 50] * 5, rel=0.05
    )
    assert summary.energy_per_token_J == pytest.approx(summary.gpu_energy_J / 500)
    total_J = summary.gpu_energy_J + (summary.cpu_energy_J or 0)
    assert (summary.footprint.carbon_g, summary.footprint.cost) == pytest.approx(
        (total_J / 3.6e6 * 600, total_J / 3.6e6 * 0.45)
    )


@pytest.mark.long
def test_millions_of_steps_on_several_threads_are_counted_and_take_no_room(lab):
    lab.gpus()
    lab.run_program("idle/millions_of_steps.py")
    summary = lab.summary()
    assert (summary.steps, summary.samples, summary.phases[0].count) == (2_000_000, 4_000_000, 2_000_000)
    assert sum(path.stat().st_size for path in lab.savedir.rglob("*")) < 100_000 + 10_000 * summary.duration_s
