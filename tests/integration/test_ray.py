"""Ray Train and Ray Tune on a local cluster, under `make test-schedulers`."""

from importlib.util import find_spec

import pytest

from tests.support.jobs import WATTS, check_one_job
from tests.support.lab import PROGRAMS

pytestmark = [pytest.mark.schedulers, pytest.mark.skipif(not find_spec("ray"), reason="needs ray[train,tune]")]


@pytest.fixture(params=["monitor", "run"])
def launch(lab, server, request):
    lab.gpus(2, watts=WATTS)
    # Ray would hide the boards from workers that have asked for no GPU, and torch here has no CUDA.
    lab.env.update(MLFLOW_EXPERIMENT_NAME=lab.env["EXPERIMENT"], RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1")
    script = PROGRAMS / "commands/on_ray.py"
    if request.param == "run":
        return lambda kind: lab.cli("run", script, kind, "run")
    return lambda kind: lab.run_program(script, kind, "monitor")


def test_train_is_one_job_with_a_total_and_a_recording_beside_the_script(lab, server, launch):
    launch("train")
    assert check_one_job(lab, server, [0, 1]).complete


@pytest.mark.parametrize("launch", ["monitor"], indirect=True)
def test_trials_of_tune_are_jobs_of_their_own(lab, server, launch):
    launch("tune")
    summaries = [lab.summary(folder) for folder in lab.savedir.iterdir()]
    assert [(each.complete, each.gpus[0].shared) for each in summaries] == [(True, True)] * 2
    totals_J = [run.data.metrics["job_gpu_energy_J"] for run in server.runs() if "job_gpu_hours" in run.data.metrics]
    assert totals_J == pytest.approx([8 * WATTS[0]] * 2, rel=0.05)


@pytest.mark.parametrize("launch", ["run"], indirect=True)
def test_under_run_they_are_ranks_of_one_job_and_their_gpu_counts_once(lab, server, launch):
    launch("tune")
    summary = lab.summary()
    assert (summary.complete, [gpu.ranks for gpu in summary.gpus]) == (True, [[0, 1]])
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(WATTS[0] * summary.duration_s, rel=0.02)
