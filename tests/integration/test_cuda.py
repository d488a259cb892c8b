"""Ordinary scripts on the CUDA build of torch. What needs the rig's truth is left out on a real GPU."""

import re

import pytest

from tests.support.cuda import ENERGY_ERROR, SCRIPTS, CudaLab, torchrun
from tests.support.lab import ROOT, line_of, nvidia_uuid
from tests.support.rules import JobTruth, check_rules

# The script, its steps and other arguments, and the rig. `speed` lets a busy machine's host keep its GPU fed.
HEALTHY = {
    "plain": ("loop.py", 150, ["--rows", 2048], {}),
    "amp": ("loop.py", 120, ["--precision", "amp"], {"speed": 0.04}),
    "compiled": ("loop.py", 150, ["--rows", 2048, "--compile", "default"], {}),
    "reduce-overhead": ("loop.py", 150, ["--rows", 2048, "--compile", "reduce-overhead"], {}),
    "graph": ("graph.py", 300, [], {}),
    "cuda:1": ("loop.py", 150, ["--rows", 2048, "--device", "cuda:1", "--prepare-s", 2], {"gpus": 2}),
    "data-parallel": ("loop.py", 80, ["--parallel", "data-parallel", "--prepare-s", 2], {"gpus": 2, "speed": 0.15}),
    "ddp": ("loop.py", 100, ["--rows", 2048, "--parallel", "ddp"], {"gpus": 2, "ranks": 2, "speed": 0.7}),
    "lightning": ("lightning_fit.py", 100, [], {"gpus": 2, "speed": 0.7}),
    "hugging-face": ("hf_trainer.py", 60, [], {"speed": 0.02}),
}
LONG = ("amp", "compiled", "data-parallel")
CARDS = ["h100", pytest.param("geforce", marks=pytest.mark.long)]


@pytest.fixture
def cuda(lab):
    return CudaLab(lab)


def loading_s(job):
    return sum(cause.seconds for cause in job.summary.steady.idle if cause.cause == "data loading")


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in HEALTHY])
def test_a_healthy_script_gets_its_energy_steps_and_idle_time(cuda, name, card):
    script, steps, arguments, rig = HEALTHY[name]
    job = cuda.run(script, "--steps", steps, *arguments, card=card, **rig)
    summary = job.summary
    assert (summary.steps, summary.complete) == (steps, True)
    assert summary.steady.gpu_step_time_s > 0
    assert "training goes on" not in job.process.stderr
    if job.truth or "speed" not in rig:
        assert set(job.kinds) <= {"slow_startup"}  # A compilation or a busy machine makes that one true.
    if job.truth:
        assert [gpu.uuid for gpu in summary.gpus] == [nvidia_uuid(index) for index in job.truth.contexts]
        # The truth is of the ranks' lifetimes. Before and after them, torchrun holds idle GPUs.
        true_J = job.truth.energy_J + job.truth.idle_W * summary.launch_s
        assert summary.gpu_energy_J == pytest.approx(true_J, rel=ENERGY_ERROR[card])
        check_rules(summary, JobTruth(true_J), ENERGY_ERROR[card])
        assert (summary.launch_s > 0) == ("ranks" in rig)
        idle_s = sum(rank.idle_s for rank in summary.ranks) / len(summary.ranks)
        assert idle_s == pytest.approx(job.truth.idle_s, rel=0.1)
        assert job.truth.contexts == ([1] if name == "cuda:1" else list(range(rig.get("gpus", 1))))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(("step_s", "steps"), [(0.01, 900), (0.1, 90), pytest.param(2, 8, marks=pytest.mark.long)])
def test_an_input_bound_loop_is_found_at_any_step_time(cuda, step_s, steps, card):
    """Each step waits for its loss, so the GPU is idle for all of the loading."""
    rows = round(step_s / 2 / 0.043 * 1024)
    speed = min(1024 / rows, 1)
    job = cuda.run(
        "loop.py", "--steps", steps, "--load-s", step_s / 2, "--rows", min(rows, 1024), card=card, speed=speed
    )
    assert (job.kinds[0], job.summary.findings[0].location) == ("input_bound", line_of("cuda/loop.py", "# reads"))
    true_s = job.process.told["steady_loading_s"]
    assert (loading_s(job), job.summary.findings[0].seconds) == pytest.approx((true_s, true_s), rel=0.2)


def test_loading_behind_queued_kernels_is_no_finding_and_the_rate_is_the_gpus(cuda):
    """The host runs ahead, on a side stream, for the whole of a short trial."""
    job = cuda.run("loop.py", "--steps", 40, "--rows", 4096, "--load-s", 0.02, "--no-wait", "--side-stream")
    steady = job.summary.steady
    assert set(job.kinds) <= {"slow_startup"}
    assert steady.step_time_s == pytest.approx(1 / steady.steps_per_s, rel=0.05)
    if job.truth:
        assert steady.steps_per_s == pytest.approx(40 / job.truth.busy_s, rel=0.03)


def test_a_query_from_another_thread_would_spoil_a_capture(cuda):
    """So a script that captures, and ends well, shows that we made none."""
    said = cuda.python(SCRIPTS / "spoils_a_capture.py", exit_code=1).process.stderr
    assert "previous error during capture" in said


def test_each_replay_of_a_graph_is_a_step_behind_a_slow_loader(cuda):
    job = cuda.run("graph.py", "--steps", 150, "--load-s", 0.04)
    assert (job.summary.steps, job.kinds[0]) == (150, "input_bound")


def test_a_slow_gradient_hook_is_named_by_its_line(cuda):
    job = cuda.run("loop.py", "--steps", 40, "--hook-s", 0.2)
    assert (job.kinds[0], job.summary.findings[0].location) == ("host_bound", line_of("cuda/loop.py", "# hook"))


@pytest.mark.long
def test_new_shapes_are_recompiling(cuda):
    assert cuda.run("new_shapes.py").kinds[0] == "recompiling"


def test_the_tutorials_script_is_input_bound_on_a_gpu_at_full_speed(cuda, lab):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[1]
    job = cuda.run(lab.write("train.py", script.replace("9600", "3200")))
    assert job.kinds[0] == "input_bound"
    assert "unused_gpu" not in job.kinds


def test_a_job_that_fails_before_training_has_no_unused_gpu(cuda):
    job = cuda.run("loop.py", "--prepare-s", 4, "--device", "no-such-device", gpus=2, exit_code=1)
    assert (job.summary.failed, job.kinds) == (True, [])


def test_a_script_that_sets_its_visible_gpu_gets_that_one(cuda):
    job = cuda.run("loop.py", "--steps", 150, "--visible", 1, "--prepare-s", 2, gpus=2)
    assert set(job.kinds) <= {"slow_startup"}
    if job.truth:
        assert [gpu.uuid for gpu in job.summary.gpus] == [nvidia_uuid(1)]
        assert job.summary.idle_s == pytest.approx(job.truth.idle_s, abs=1)


@pytest.mark.long
def test_a_long_preparation_before_lightning_is_no_unused_gpu(cuda, store):
    arguments = ["run", SCRIPTS / "lightning_fit.py", "--steps", 30, "--prepare-s", 31]
    assert "unused_gpu" not in cuda.python("-m", "itwin_profile", *arguments, gpus=2).kinds


def test_a_phase_waits_for_the_gpu_that_the_job_uses(cuda):
    job = cuda.python(SCRIPTS / "waits_in_a_phase.py", gpus=2)
    told = job.process.told
    assert told["left_s"] < told["duration_s"] / 4
    if job.truth:
        assert job.truth.contexts == [1]
        assert told["gpu_time_s"] == pytest.approx(60 * 2 * 8192**3 / 40e12, rel=0.1)


def test_tf32_does_not_end_the_measurement_of_hugging_faces_callback(cuda):
    job = cuda.python(SCRIPTS / "hf_trainer.py", "--steps", 60, "--callback", speed=0.02)
    assert (job.summary.steps, job.summary.gpu_energy_coverage) == (60, pytest.approx(1, abs=0.01))
    assert job.summary.steady.mfu_basis.endswith("in tf32")
    if job.truth:
        assert job.summary.gpu_energy_J == pytest.approx(job.truth.energy_J, rel=0.01)


def test_the_main_job_on_two_ranks_with_nccl(cuda, server, page):
    overrides = ["_target_=digits_trainer.DigitsTrainer", "epochs=30", f"logger.experiment_name='{server.experiment}'"]
    patient = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150}
    command = [*torchrun(2), "-m", "itwin_profile", "train", ROOT / "configs/ddp.yaml", *overrides]
    job = cuda.python(*command, gpus=2, speed=0.02, **patient)
    workers, job_run = server.workers(), server.job()
    assert [run.info.run_name for run in workers] == ["worker_0", "worker_1"]
    assert len({run.data.tags["gpu_uuid"] for run in workers}) == 2
    if job.truth:
        assert job_run.data.metrics["job_gpu_energy_J"] == pytest.approx(job.truth.energy_J, rel=0.01)
    for worker in workers:
        assert max(server.values(worker, "gpu_utilization_percent")) > 0
        page.goto(f"{server.uri}/#/experiments/{job_run.info.experiment_id}/runs/{worker.info.run_id}/model-metrics")
        page.reload()
        for key in ("gpu_power_W", "gpu_utilization_percent"):
            page.get_by_placeholder("Search metric charts").fill(f"^{key}")
            cards = page.get_by_test_id("experiment-view-compare-runs-card")
            line = cards.filter(has=page.get_by_title(key, exact=True)).locator("path.js-line").first
            line.wait_for(state="attached")
            assert line.get_attribute("d").count("L") >= 1


def test_the_self_test_trains_a_model(cuda):
    said = cuda.python("-m", "itwin_profile", "doctor", "--self-test").process.stdout
    assert "ok   counted 240 of 240 steps" in said
    assert "ok   a CUDA graph was captured" in said
