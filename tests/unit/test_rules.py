"""The rules that hold for a job of any shape, and cases in which one span's seconds were given to another."""

import os

import pytest

from itwin_profile.recording.lines import CodeLocation
from itwin_profile.views.answer import is_healthy
from itwin_profile.views.bars import run_bars
from itwin_profile.views.tables import cause_table
from tests.support.drawn_jobs import COLLECTIVE, run_drawn_job
from tests.support.fake_clock import FORWARD, HOST, LOADING, SAVING, START, Job, Run
from tests.support.rules import check_rules

STEP = (32, 0, 0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWN_JOBS", 12))))
def test_a_drawn_job_keeps_the_rules(tmp_path, seed):
    check_rules(*run_drawn_job(tmp_path, seed))


def two_ranks(savedir, first, second):
    Run(savedir, first, world_size=2)
    return Run(savedir, second, seed=1, rank=1, world_size=2).summary


def test_a_barrier_behind_one_ranks_preparation_is_only_a_slow_start(tmp_path):
    prepares = Job("h100").add(12, 0, HOST).repeat(12, (0.2, 1, FORWARD), counts=STEP)
    waits = Job("h100").add(2).add(10, 1, COLLECTIVE, 150).repeat(12, (0.2, 1, FORWARD), counts=STEP)
    assert [finding.kind for finding in two_ranks(tmp_path, prepares, waits).findings] == ["slow_startup"]


def test_uneven_ranks_whose_hosts_run_ahead_are_judged_by_what_their_gpus_did_meanwhile(tmp_path):
    light = Job("h100").add(1).repeat(30, (0.3, 1, FORWARD), (0.2, 1, FORWARD, 150), jitter=0, counts=STEP)
    heavy = Job("h100").add(1).repeat(30, (0.5, 1, FORWARD), jitter=0, counts=STEP)
    for job in (light, heavy):
        job.steps = [(START + 1 + 0.8 * (at - START - 1), counts) for at, counts in job.steps]
    (finding,) = two_ranks(tmp_path, light, heavy).findings
    assert (finding.kind, finding.rank) == ("straggler", 1)
    assert finding.expected_speedup == pytest.approx(1.25, abs=0.1)


def test_a_collective_that_never_returns_is_no_part_of_the_steady_state(tmp_path):
    job = Job("h100").add(2).repeat(20, (0.2, 1, FORWARD), counts=STEP).add(30, 1, COLLECTIVE, 150)
    summary = Run(tmp_path, job).summary
    assert summary.steady.working_percent > 97
    assert summary.headline.startswith("GPU busy")


def test_a_job_that_is_87_percent_busy_is_busy_in_every_view(tmp_path):
    summary = Run(tmp_path, Job("h100").repeat(20, (0.2, 0.87, FORWARD), counts=STEP)).summary
    assert summary.verdict.startswith("GPU busy 87%")
    assert (summary.headline, is_healthy(summary)) == ("GPU busy 87% of the steady state", True)


def test_with_ranks_of_different_lengths_a_cause_has_one_share_in_every_view(tmp_path):
    first, second = (Job("h100").repeat(seconds, (1, 0, LOADING), (1, 1, FORWARD), counts=STEP) for seconds in (40, 20))
    summary = two_ranks(tmp_path, first, second)
    (bar,) = [bar for bar in run_bars(summary) if bar.name == "idle: data loading"]
    assert bar.share == pytest.approx(0.5, abs=0.03)
    assert bar.figure.endswith(cause_table(summary).rows[0][3])
    assert f"idle {summary.idle_percent:.0f}% of the run" in summary.verdict
    assert f"idle {summary.idle_percent:.0f}% of the time" in summary.headline_detail


def test_a_first_checkpoint_is_named_after_any_number_of_other_lines(tmp_path):
    job = Job("h100")
    for line in range(320):
        job.add(0.5, 0, CodeLocation("host", "prepare", f"prepare.py:{line}"))
    causes = Run(tmp_path, job.add(20, 0, SAVING)).summary.idle
    assert (SAVING.cause, SAVING.location) in [(cause.cause, cause.location) for cause in causes]


def test_a_leak_is_found_after_a_long_flat_start_up(tmp_path):
    job = Job("h100").add(50).repeat(30, (0.2, 1, FORWARD), counts=STEP)
    job.memory_MiB_at = lambda at: 1024 + 100 * max(at - START - 50, 0)
    assert "memory_growth" in [finding.kind for finding in Run(tmp_path, job).summary.findings]
