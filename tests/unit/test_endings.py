"""Hangs, pauses and growing memory on the fake clock, and the verdict across ranks."""

import errno
import random
from types import SimpleNamespace

import pytest

from itwin_profile.analysis.hangs import culprits_by_collectives, find_culprits, group_stacks
from itwin_profile.backends.host import HostReading
from itwin_profile.monitor.failures import describe_failure
from itwin_profile.recording.endings import Stillness
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.sampler.deaths import reason_in
from itwin_profile.views.answer import closing_lines, is_healthy
from tests.support.fake_clock import FORWARD, HOST, LOADING, SAVING, START, Job, Run

BLOCKED = CodeLocation("wait", "upload", "train.py:9")
COMPILING = CodeLocation("host", "compilation", "train.py:4")


def trained(seconds=20, card="h100", job=None):
    return (job or Job(card).add(2)).repeat(seconds, (0.3, 1, FORWARD), counts=(8, 0, 0))


def hang_warnings(run):
    return [(at, text) for at, text in run.warnings if "seems to hang" in text]


@pytest.mark.parametrize("card", ["h100", "geforce"])
@pytest.mark.parametrize("spins", [False, True])
def test_a_hang_is_announced_within_a_minute_and_ends_the_job(tmp_path, card, spins):
    job = trained(card=card)
    hung_at_s = job.end - START
    job.add(70, float(spins), BLOCKED, watts=job.card.idle_watts * (1.2 if spins else 1))
    run = Run(tmp_path, job, outcome="killed", sources={"train.py:9": "upload(file)"})
    ((at_s, text),) = hang_warnings(run)
    assert at_s - hung_at_s < 60
    assert "train.py:9: `upload(file)`" in text
    ending = run.summary.ending
    assert (ending.kind, ending.rank, ending.location, ending.last_step) == ("hang", 0, "train.py:9", len(job.steps))
    assert run.summary.findings == []
    assert closing_lines(run.summary)[0].startswith("The job hung.")


def test_a_warning_is_taken_back_when_the_job_goes_on(tmp_path):
    run = Run(tmp_path, trained(job=trained().add(60, site=BLOCKED)))
    assert ["seems to hang" in text for _, text in run.warnings] == [True, False]
    assert run.summary.ending is None
    assert run.summary.findings[0].kind == "stalled"


# The seconds of each ordinary pause, how busy the GPU and the host are in it, and where the thread is.
PAUSES = {
    "evaluation": (200, 0.9, 100, FORWARD),
    "checkpoint": (110, 0, 5, SAVING),
    "compilation": (400, 0, 100, COMPILING),
    "metrics on the host": (400, 0, 100, HOST),
    "a loader's restart": (40, 0, 1, LOADING),
    "upload": (40, 0, 2, BLOCKED),
}


@pytest.mark.parametrize("seed", range(30))
def test_an_ordinary_pause_is_no_hang(tmp_path, seed):
    longest_s, busy, cpu_percent, site = list(PAUSES.values())[seed % len(PAUSES)]
    draw = random.Random(seed)
    job = Job("geforce").add(1) if draw.random() < 0.3 else trained(5, "geforce")
    job.add(draw.uniform(20, longest_s), busy, site)
    job.host_at = lambda at: HostReading(cpu_percent, 1000, None)
    run = Run(tmp_path, trained(3, job=job), seed)
    assert run.warnings == []
    assert run.summary.ending is None


@pytest.mark.parametrize("was_reserved", [False, True])
def test_growing_memory_is_a_leak_unless_it_was_reserved(tmp_path, monkeypatch, was_reserved):
    monkeypatch.setattr("itwin_profile.common.cgroups.memory_limit_bytes", lambda pid: 4 << 30)
    job = trained(60)
    job.host_at = lambda at: HostReading(100, 500 + 40 * (at - START), None)
    job.reserved_MiB_at = lambda at: 4000 if was_reserved else 1000 + 40 * (at - START)
    run = Run(tmp_path, job)
    assert [found.kind for found in run.summary.findings] == ([] if was_reserved else ["memory_growth"])
    assert ["4,096 MiB are full in" in text for _, text in run.warnings] == ([] if was_reserved else [True])
    assert run.summary.peak_host_memory_MiB == pytest.approx(3000, rel=0.02)


def test_a_resumed_job_gives_the_hours_that_it_did_twice(tmp_path):
    first = trained(job=trained(30).add(2, site=SAVING), seconds=25)
    Run(tmp_path, first, outcome="killed", pid=1)
    summary = Run(tmp_path, trained(60), begins_s=100, pid=2).summary
    assert (summary.restarts, summary.ending) == (1, None)
    assert 3600 * summary.repeated_gpu_hours == pytest.approx(25, abs=4)
    assert not is_healthy(summary)


def test_a_thousand_ranks_read_as_two_groups():
    ranks = {rank: Stillness(stack=["train.py:5 in step"], waits_for_ranks=True) for rank in range(1000)}
    ranks[617] = Stillness(stack=["train.py:9 in upload"])
    assert find_culprits(ranks) == [617]
    assert [len(group.ranks) for group in group_stacks(ranks)] == [1, 999]


def test_no_rank_is_blamed_where_all_wait_or_none_does():
    for waits in (True, False):
        assert find_culprits({rank: Stillness(waits_for_ranks=waits) for rank in range(4)}) == []
    assert find_culprits({3: Stillness(waits_for_ranks=True)}) == []  # The others are on other disks.


@pytest.mark.parametrize(
    ("counts", "culprits"),
    [
        ([[8, 7], [7, 7], [8, 7]], [1]),  # It never reached the collective.
        ([[9, 8], [8, 7], [9, 8]], [1]),  # Its GPU never finished one that the others have.
        ([[8, 7], [8, 7], [8, 7]], []),
    ],
)
def test_collectives_name_the_rank(counts, culprits):
    assert culprits_by_collectives({rank: {"0": own} for rank, own in enumerate(counts)}) == culprits


def test_only_numbers_are_taken_from_an_exceptions_message():
    try:
        raise RuntimeError(
            "hunter2: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which "
            "512.00 MiB is free. Of the allocated memory 70.00 GiB is allocated by PyTorch, and 8.00 GiB is reserved "
            "by PyTorch but unallocated."
        )
    except RuntimeError as error:
        failure = describe_failure(error)
    assert failure["kind"] == "gpu_out_of_memory"
    assert failure["memory_MiB"] == {"asked": 2048, "capacity": 81920, "free": 512, "allocated": 71680, "cached": 8192}
    assert "hunter2" not in str(failure)


@pytest.mark.parametrize(("free_bytes", "disk"), [(0, "/proc"), (1 << 30, None)])
def test_a_full_disk_is_named_only_if_it_is_seen_to_be_full(monkeypatch, free_bytes, disk):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=free_bytes))
    try:
        raise OSError(errno.ENOSPC, "No space left on device", "/proc/hunter2/last.pt")
    except OSError as error:
        failure = describe_failure(error)
    assert (failure["kind"], failure["full_disk"]) == ("disk_full", disk)
    assert "hunter2" not in str(failure)


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("JobState=COMPLETING Reason=TimeLimit Restarts=0", "time_limit"),
        ("JobState=COMPLETING Reason=None Restarts=0", "cancelled"),
        ("JobState=COMPLETING Reason=None Restarts=1", None),
        ("JobState=COMPLETING Reason=None Restarts=0 PreemptTime=2026-01-01T00:00:00", None),
        ("JobState=RUNNING Reason=None Restarts=0", None),
    ],
)
def test_slurms_reason(job, reason):
    assert reason_in(job) == reason
