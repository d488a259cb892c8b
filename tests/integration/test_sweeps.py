"""Each MLflow run that a script opens gets its own span, and the job counts each joule once."""

import pytest

from tests.support.lab import PROGRAMS
from tests.support.programs import free_port

SWEEP = PROGRAMS / "commands/sweep.py"
_CLOSING_MS = 2000  # MLflow takes a run's end time before it tells the server.


def by_name(tracker):
    return {run.info.run_name: run for run in tracker.runs()}


def check_trials(lab, server, told, keys=("job_gpu_energy_J", "gpu_energy_J")):
    runs = by_name(server)
    for number in range(len(told)):
        run = runs[f"trial-{number}"]
        for key in keys:
            assert run.data.metrics[key] == pytest.approx(told[f"trial-{number}"], rel=0.04)
        assert server.values(run, "gpu_power_W")[-1] == pytest.approx(200 + 200 * number, rel=0.1)
        curve = server.history(run, "gpu_energy_J")
        assert [point.value for point in curve] == sorted(point.value for point in curve)
        assert all(run.info.start_time <= point.timestamp <= run.info.end_time + _CLOSING_MS for point in curve)
    return runs


@pytest.mark.parametrize("shape", ["in turn", "nested", "monitors"])
def test_each_trial_gets_its_own_curves_and_energy(lab, server, shape):
    lab.gpus()
    result = lab.run_program(SWEEP, shape) if shape == "monitors" else lab.cli("run", SWEEP, shape)
    runs, summary = check_trials(lab, server, result.told), lab.summary()
    job = runs["study" if shape == "nested" else summary.job_id]
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J)
    true_J = sum(result.told.values()) + 122 * (summary.duration_s - 3 * 3.3)
    assert summary.gpu_energy_J == pytest.approx(true_J, rel=0.02)
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    curves = {name: server.values(run, "gpu_energy_J") for name, run in runs.items()}
    lab.cli("sync")
    assert {name: server.values(run, "gpu_energy_J") for name, run in by_name(server).items()} == curves


@pytest.mark.long
def test_a_long_first_trial_ends_with_its_own_energy(lab, server):
    lab.gpus()
    check_trials(lab, server, lab.cli("run", SWEEP, "in turn", SECONDS_OF_TRAINING=14).told)


@pytest.mark.long
def test_scripts_that_a_shell_starts_in_turn(lab, server):
    lab.gpus()
    result = lab.cli("run", "--", "bash", "-c", f"for n in 0 1 2; do python {SWEEP} $n; done")
    runs, summary = by_name(server), lab.summary()
    for name in ("trial-0", "trial-1", "trial-2"):
        assert runs[name].data.metrics["job_gpu_energy_J"] == pytest.approx(result.told[name], rel=0.04)
    assert runs[summary.job_id].data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J)


@pytest.mark.parametrize("suffix", ["", "-other"])
def test_an_only_run_that_opens_after_the_training_takes_over_from_ours(lab, server, suffix):
    lab.gpus(watts=[200])
    lab.cli("run", "--experiment-name", server.experiment, PROGRAMS / "run/logs_at_the_end.py", suffix)
    assert len(server.runs()) == (0 if suffix else 2)
    server.experiment += suffix
    job, (worker,), summary = server.job(), server.workers(), lab.summary()
    assert (job.info.run_name, worker.data.tags["mlflow.parentRunId"]) == ("theirs", job.info.run_id)
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(200 * summary.duration_s, rel=0.02)
    assert worker.data.metrics["gpu_energy_J"] == pytest.approx(summary.gpu_energy_J)


def test_trials_in_threads_are_marked_as_sharing(lab, server):
    lab.gpus()
    lab.cli("run", SWEEP, "threads")
    assert ["gpu_shared" in by_name(server)[f"trial-{number}"].data.tags for number in range(2)] == [True, True]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_lightning_folds(lab, server, ranks):
    lab.gpus(2, watts=[100, 300])
    launcher = ["torchrun", "--master-port", free_port(), "--nproc-per-node", 2] if ranks > 1 else ["python"]
    lab.cli("run", "--", *launcher, PROGRAMS / "lightning/folds.py")
    runs, summary = by_name(server), lab.summary()
    for fold in (runs[f"fold-{number}"].data.metrics for number in range(3)):
        assert fold["job_mean_gpu_power_W"] == pytest.approx(100 if ranks == 1 else 400, rel=0.03)
        assert 2.5 * ranks < 3600 * fold["job_gpu_hours"] < summary.duration_s * ranks / 3
    assert runs[summary.job_id].data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J)
