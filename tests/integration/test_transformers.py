"""The Hugging Face callback, on a tiny model made from a config."""

import sys

import numpy as np
import pytest

from tests.support.lab import PROGRAMS, ROOT, line_of, nvidia_uuid
from tests.support.readback import tensorboard_values


def test_the_example_then_evaluation_an_exception_and_a_resume(lab):
    lab.gpus(watts=[200])
    result = lab.run_program("huggingface/every_stage.py", ROOT / "examples/huggingface_callback.py", exit_code=1)
    example = lab.summary()
    assert (example.tokens, example.samples, example.steps) == (2 * 512 * 32, 2 * 512, 2 * 64)
    assert example.energy_per_token_J == pytest.approx(200 * example.duration_s / example.tokens, rel=0.1)
    assert "32768 tokens; joules per token: 0." in result.stdout
    power = tensorboard_values(lab.folder / "tiny-gpt/runs/tensorboard/gpu-rank-0", "gpu_power_W")
    assert np.median(power) == pytest.approx(200, rel=0.15)

    whole = lab.summary("whole")
    assert {phase.path: phase.count for phase in whole.phases} == {"epoch": 2, "evaluation": 4}
    assert (whole.steps, whole.samples, whole.tokens, whole.complete) == (8, 48, 48 * 8, True)
    assert (result.told["hooks"], result.told["running"]) == (0, False)
    flops_per_s = result.told["flops"] / 8 * whole.steady.steps_per_s
    assert whole.steady.mfu_percent == pytest.approx(100 * flops_per_s / 1e9, rel=0.01)

    resumed = lab.summary("resumed")
    assert [call.outcome for call in lab.recording("resumed").streams] == ["raised", "returned"]
    assert (resumed.steps, resumed.tokens) == (5 + 20, (5 + 20) * 2 * 6)
    for savedir in ("caught", "uncaught"):
        assert [call.outcome for call in lab.recording(savedir).streams] == ["raised"]
        assert lab.summary(savedir).steps == 5
    assert "training goes on" not in result.stderr


def test_an_unedited_script_under_torchrun_gets_its_run_tokens_and_idle_causes(lab, store):
    lab.gpus(2)
    script = PROGRAMS / "huggingface/stock.py"
    command = ["--no-python", sys.executable, "-m", "itwin_profile", "run", "--flush-timeout", 90, script]
    # Only the twelve longest causes are listed, and on a busy machine the imports are many of them.
    callbacks = lab.torchrun(2, *command, LOAD_S=0.2).finish().told["callbacks"]

    assert (callbacks.count("Works"), callbacks.count("GPUMonitorCallback")) == (1, 1)
    job, workers, summary = store.job(), store.workers(), lab.summary()
    assert "train_loss" in job.data.metrics
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J, rel=1e-4)
    assert [len(store.values(run, "epoch_energy_per_token_J")) for run in workers] == [2, 2]
    assert all(store.values(run, "gpu_power_W") for run in workers)
    assert [(gpu.uuid, gpu.ranks) for gpu in summary.gpus] == [(nvidia_uuid(0), [0]), (nvidia_uuid(1), [1])]
    assert summary.tokens == 2 * 24 * 8
    loading = [cause.location for cause in summary.idle if cause.cause == "data loading"]
    assert line_of("huggingface/tiny_gpt.py", "# LOAD") in loading
