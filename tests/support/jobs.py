"""What must hold of any job on boards that each draw a power of their own."""

import sys

import pytest

from itwin_profile.timeline.calls import load_calls
from tests.support.lab import PROGRAMS, nvidia_uuid
from tests.support.rules import JobTruth, check_rules

CLI = (sys.executable, "-m", "itwin_profile")
RANKS, PLAIN, ON_GPU = (PROGRAMS / "commands" / name for name in ("ranks.py", "plain.py", "on_gpu.py"))
WATTS = [150, 300, 450, 600]
JOB_S = 9  # Each end of a job may be off by an update of the counter, 0.1 s, and most tests ask for 2%.


def check_one_job(lab, tracker, gpus, status="FINISHED"):
    """`gpus` has each rank's board. Returns the summary."""
    summary, job = lab.summary(), tracker.job()
    assert len([folder for folder in lab.savedir.iterdir() if any(folder.glob("rank-*/*.bin"))]) == 1
    assert {rank: gpu.uuid for gpu in summary.gpus for rank in gpu.ranks} == dict(enumerate(map(nvidia_uuid, gpus)))
    _check_all_training_is_measured(lab, len(gpus))
    true_J = sum(WATTS[int(gpu.uuid[5])] * gpu.duration_s for gpu in summary.gpus)
    check_rules(summary, JobTruth(true_J, has_succeeded=status == "FINISHED"), energy_error=0.02)
    assert summary.gpu_energy_coverage > 0.99
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(true_J, rel=0.02)
    assert [run.info.run_name for run in tracker.workers()] == [f"worker_{rank}" for rank in range(len(gpus))]
    assert (job.info.status, summary.missing_ranks) == (status, [])
    return summary


def _check_all_training_is_measured(lab, ranks):
    """By the processes' own account, so that a measurement that stops early cannot pass for a shorter job.

    A killed call ends at its signal, and its process lives on while the samples are delivered.
    """
    calls, trained = load_calls(lab.recording()), set()
    for path in lab.folder.glob("trained-*"):
        rank, times = int(path.name.split("-")[1]), [float(line) for line in path.read_text().split()]
        trained.add(rank)
        spans = [
            (call.start, call.end, call.stream.outcome in ("returned", "raised")) for call in calls if call.rank == rank
        ]
        assert any(start <= times[0] and (times[-1] <= end or not is_complete) for start, end, is_complete in spans), (
            f"rank {rank} trained from {times[0]} to {times[-1]}, and was measured in {spans}"
        )
    assert trained == set(range(ranks))
