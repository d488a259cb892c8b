"""Advice is right or withheld, on jobs that copy, wait, cycle, warm up and slow down. The clock is fake."""

import random
from dataclasses import replace

import pytest

from itwin_profile.analysis.comparison import compare, failed_gates
from itwin_profile.common import cores
from itwin_profile.common.ranks import Rank
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.recording.steps import LoaderFacts
from tests.support.fake_clock import AUGMENT, BACKWARD, FORWARD, LOADING, SAVING, Job, Run

UPLOAD = CodeLocation("copy", "copying to the GPU", "train.py:11")
ITEM = CodeLocation("gpu_wait", "train", "train.py:12")
EVALUATION = CodeLocation("gpu_wait", "evaluate", "train.py:13")
JOIN = CodeLocation("wait", "waiting for another thread or process", "train.py:14")
COMPILING = CodeLocation("host", "compilation", "train.py:15")
SOURCES = {"train.py:11": "x = x.to(device)", "train.py:12": "total += loss.item()"}
COUNTS = (32, 0, 0)
CARDS = ["h100", "geforce"]


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def steps(job, count, *parts, counts=COUNTS):
    for _ in range(count):
        job.repeat(1e-9, *parts, counts=counts, seed=len(job.steps), jitter=0.01)
    return job


@pytest.mark.parametrize("card", CARDS)
def test_pageable_batches_are_copy_bound(tmp_path, card):
    job = Job(card).repeat(20, (0.03, 0, UPLOAD), (0.004, 1, FORWARD), (0.046, 1, ITEM), counts=COUNTS)
    loader = LoaderFacts(4, True, 8, step_bytes=3e8, pins=False, built_at="train.py:7")
    (found,) = Run(tmp_path, job, loader=loader, sources=SOURCES).summary.findings
    assert (found.kind, found.location, found.edit, found.edit_location) == (
        "copy_bound",
        "train.py:11",
        "pin_memory=True",
        "train.py:7",
    )
    assert "non_blocking=True" in found.advice
    assert found.expected_speedup == pytest.approx(1.4, rel=0.1)


def test_a_blocking_copy_of_small_batches_is_only_a_wait(tmp_path):
    job = Job("geforce").repeat(20, (0.03, 1, UPLOAD), (0.05, 0, AUGMENT), counts=COUNTS)
    summary = Run(tmp_path, job, loader=LoaderFacts(4, True, 8, step_bytes=1e4, pins=False)).summary
    assert [(found.kind, found.location) for found in summary.findings] == [("host_bound", AUGMENT.location)]


@pytest.mark.parametrize(
    ("changes", "idle_cores", "edit", "said"),
    [
        ({}, None, "num_workers=4, persistent_workers=True", "at train.py:7"),
        (
            {"repeats_in_workers": True, "changes_between_epochs": True},
            None,
            "num_workers=1",
            "repeat the whole stream",
        ),
        ({"uses_cuda": True}, None, None, "would crash"),
        ({"cores": 1}, None, None, "are full"),
        ({}, 0.1, None, "are full"),
    ],
)
def test_workers_are_advised_only_where_they_are_safe_and_can_help(tmp_path, changes, idle_cores, edit, said):
    job = Job("h100").repeat(10, (0.2, 0, LOADING), (0.1, 1, FORWARD), counts=COUNTS)
    job.idle_cores = idle_cores
    (found,) = Run(
        tmp_path, job, loader=replace(LoaderFacts(0, False, 8, built_at="train.py:7"), **changes)
    ).summary.findings
    assert found.edit == edit
    assert said in found.advice


@pytest.mark.parametrize(("own", "parents", "limit", "share"), [(16, 16, None, 4), (4, 16, None, 4), (64, 64, 8.0, 2)])
def test_ranks_share_the_cores_that_they_inherit(monkeypatch, own, parents, limit, share):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda pid: set(range(parents if pid else own)))
    monkeypatch.setattr(cores, "cpu_limit", lambda: limit)
    assert cores.cores_of_rank(Rank(1, 1, 4)) == share


@pytest.mark.parametrize(("memory_MiB", "fits"), [(8_000, True), (70_000, False)])
def test_a_larger_batch_is_advised_only_if_it_fits(tmp_path, memory_MiB, fits):
    job = Job("h100").repeat(10, (0.2, 0.4, FORWARD), counts=COUNTS)
    job.memory_MiB_at = lambda at: memory_MiB
    (found,) = Run(tmp_path, job).summary.findings
    assert (found.kind, "larger batch" in found.advice) == ("launch_bound", fits)


def test_a_wait_for_another_process_is_no_cause(tmp_path):
    job = Job("h100").repeat(15, (0.6, 0, JOIN), (0.4, 1, FORWARD), counts=COUNTS)
    assert kinds(Run(tmp_path, job).summary) == ["unexplained_idle"]


def test_light_kernels_on_a_lone_gpu_say_nothing_about_ranks(tmp_path):
    summary = Run(tmp_path, Job("h100").add(2).repeat(20, (3, 1, FORWARD, 150), (3, 1, FORWARD, 550))).summary
    assert "rank" not in " ".join(
        [summary.verdict, summary.headline_detail, *(found.message for found in summary.findings)]
    )


def two_ranks(savedir, first, second):
    Run(savedir, first, world_size=2)
    return Run(savedir, second, seed=1, rank=1, world_size=2).summary


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(("work_s", "spin_s"), [(0.043, 0.024), (0.25, 0.14), (0.01, 0.4)])
def test_spinning_is_found_at_any_length(tmp_path, card, work_s, spin_s):
    spin_W = 1.25 * Job(card).card.idle_watts
    fast = Job(card).add(2).repeat(20, (work_s, 1, BACKWARD), (spin_s, 1, BACKWARD, spin_W), counts=COUNTS)
    summary = two_ranks(tmp_path, fast, Job(card).add(2).repeat(20, (work_s + spin_s, 1, BACKWARD), counts=COUNTS))
    assert [(found.kind, found.rank) for found in summary.findings] == [("straggler", 1)]
    assert summary.ranks[0].waiting_s == pytest.approx(20 * spin_s / (work_s + spin_s), rel=0.15)


def test_cards_that_differ_a_little_in_power_do_not_wait(tmp_path):
    jobs = [Job("h100").repeat(20, (0.05, 1, BACKWARD, watts), counts=COUNTS) for watts in (540, 600)]
    assert kinds(two_ranks(tmp_path, *jobs)) == []


@pytest.mark.parametrize("card", CARDS)
def test_the_slow_rank_may_change_from_step_to_step(tmp_path, card):
    draw, jobs, spun_s = random.Random(0), [Job(card), Job(card)], 0.0
    for _ in range(300):
        works_s = [draw.uniform(0.01, 0.1) for _ in jobs]
        for job, work_s in zip(jobs, works_s, strict=True):
            spin_s = max(works_s) - work_s + 1e-6
            job.repeat(
                1e-9, (work_s, 1, BACKWARD), (spin_s, 1, BACKWARD, 1.25 * job.card.idle_watts), jitter=0, counts=COUNTS
            )
            job.step_sizes = [*job.step_sizes, (500 + 1e4 * work_s, max(works_s))][:128]
            spun_s += spin_s / 2
    summary = two_ranks(tmp_path, *jobs)
    assert [(found.kind, found.rank, found.changes_results) for found in summary.findings] == [
        ("straggler", None, True)
    ]
    assert summary.waiting_s == pytest.approx(spun_s, rel=0.2)


def test_a_rank_that_evaluates_alone_is_told_its_line(tmp_path):
    first, second = Job("h100"), Job("h100")
    for _ in range(5):
        steps(first, 30, (0.1, 1, BACKWARD)).add(2, 1, EVALUATION)
        steps(second, 30, (0.1, 1, BACKWARD)).add(2, 1, BACKWARD, 150)
    (found,) = two_ranks(tmp_path, first, second).findings
    assert (found.kind, found.rank, found.location) == ("straggler", 0, EVALUATION.location)
    assert "Shard" in found.advice


def test_a_rollout_is_named_and_the_rate_is_that_of_whole_cycles(tmp_path):
    job = Job("h100")
    for _ in range(3):
        steps(job.add(3, 0, AUGMENT), 40, (0.005, 1, FORWARD), (0.095, 1, ITEM))
    summary = Run(tmp_path, job, sources=SOURCES).summary
    assert [(found.kind, found.location) for found in summary.findings] == [("host_bound", AUGMENT.location)]
    assert summary.steady.steps_per_s == pytest.approx(40 / 7, rel=0.01)
    assert summary.findings[0].expected_speedup == pytest.approx(7 / 4, rel=0.1)


def test_a_cache_that_fills_is_no_part_of_the_steady_state(tmp_path):
    job = steps(steps(Job("h100"), 40, (0.3, 0, LOADING), (0.05, 1, FORWARD)), 120, (0.05, 1, FORWARD))
    summary = Run(tmp_path, job, has_events=True).summary
    assert [(found.kind, found.expected_speedup) for found in summary.findings] == [("slow_startup", None)]
    assert (summary.steady.steps_per_s, summary.steady.step_time_s) == pytest.approx((20, 0.05), rel=0.03)


def test_a_cost_that_came_once_gets_no_forecast(tmp_path):
    job = steps(steps(Job("h100"), 80, (0.1, 1, FORWARD)).add(4, 0, SAVING), 80, (0.1, 1, FORWARD))
    assert [(found.kind, found.expected_speedup) for found in Run(tmp_path, job).summary.findings] == [
        ("checkpoint_bound", None)
    ]


def test_a_loop_with_no_steps_may_recompile(tmp_path):
    assert kinds(Run(tmp_path, Job("h100").repeat(25, (1.5, 0, COMPILING), (1, 1, FORWARD))).summary) == ["recompiling"]


def test_what_a_script_with_no_steps_does_first_is_its_start_up(tmp_path):
    collecting = CodeLocation("host", "garbage collection", "train.py:6")
    job = Job("h100").repeat(10, (0.6, 0, AUGMENT), (0.4, 0, collecting)).add(8, 1, FORWARD)
    summary = Run(tmp_path, job).summary
    assert (kinds(summary), summary.idle[0].cause) == (["slow_startup"], "start-up")


@pytest.mark.parametrize(("grows", "found"), [("time", ["slowing_down"]), ("batch", []), ("once", [])])
def test_steps_that_get_slower_for_the_same_work_are_slowing_down(tmp_path, grows, found):
    job = Job("h100")
    for number in range(200):
        factor = 1 + 2 * (number > 100) if grows == "once" else 1 + number / 85
        steps(job, 1, (0.046 * factor, 1, FORWARD), counts=(round(32 * factor) if grows == "batch" else 32, 0, 0))
    assert kinds(Run(tmp_path, job).summary) == found


def gate(tmp_path, *jobs):
    rows = compare([(str(number), Run(tmp_path, job, job_id=str(number)).summary) for number, job in enumerate(jobs)])
    return rows[1], failed_gates(rows, None, None, max_slowdown=3)


def sampling(factor, count):
    job = Job("h100")
    for _ in range(count // 50):
        steps(job, 50, (0.04 * factor, 1, FORWARD)).add(1.5 * factor, 1, EVALUATION)
    return steps(job, count % 50, (0.04 * factor, 1, FORWARD))


@pytest.mark.parametrize(("factor", "count"), [(1, 215), (1, 120), (1.06, 160), (1.1, 240)])
def test_periodic_work_is_no_noise(tmp_path, factor, count):
    row, failures = gate(tmp_path, sampling(1, 160), sampling(factor, count))
    assert (row.steady_speedup, row.noise_percent < 3) == (pytest.approx(1 / factor, rel=0.01), True)
    assert ["longer per sample" in failure for failure in failures] == [True] * (factor > 1)


def test_steps_of_unknown_size_are_not_compared(tmp_path):
    small, large = (
        steps(Job("h100"), count, (step_s, 1, FORWARD), counts=(0, 0, 0)) for count, step_s in ((640, 0.02), (40, 0.09))
    )
    row, (failure,) = gate(tmp_path, small, large)
    assert (row.steady_speedup, "may differ in size" in failure) == (None, True)


@pytest.mark.parametrize("has_mask", [True, False])
def test_less_padding_is_faster_or_cannot_be_judged(tmp_path, has_mask):
    jobs = []
    for length, step_s in ((512, 0.14), (128, 0.05)):
        jobs.append(steps(Job("h100"), 100, (step_s, 1, FORWARD), counts=(8, 8 * (100 if has_mask else length), 0)))
        jobs[-1].record = (
            {"masked_tokens": 80_000, "padding": 800 * (length - 100)} if has_mask else {"unmasked_tokens": 1}
        )
    row, failures = gate(tmp_path, *jobs)
    assert (row.steady_speedup, len(failures)) == ((pytest.approx(2.8, rel=0.02), 0) if has_mask else (None, 1))
