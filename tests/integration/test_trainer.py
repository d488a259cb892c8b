"""`TorchTrainer` with real processes, and the configurations that ship with it on the CUDA build of torch."""

import sys

import pytest
import torch

from tests.support.cuda import CudaLab, torchrun
from tests.support.lab import PROGRAMS, ROOT

PATIENT = {"ITWIN_PROFILE_FLUSH_TIMEOUT": 150, "ITWIN_PROFILE_FINISH_TIMEOUT": 150}
# The overrides, and the steps, samples and tokens that they give on each rank.
CONFIGS = {
    "image-classifier": (["epochs=12", "early_stopping_patience=null"], (12 * 23, 12 * 1437, 0)),
    "language-model": (["epochs=3"], (30, 960, 960 * 32)),
    "gan": (["epochs=20"], (20 * 23, 20 * 1437, 0)),
}


def test_ddp_and_fsdp_on_two_ranks(lab):
    assert lab.torchrun(2, PROGRAMS / "trainer/on_two_ranks.py").finish().told == {"all_reduces": 6, "updates": 6}


def test_a_train_without_the_decorator_is_measured_once_and_saved(lab, server):
    lab.gpus()
    result = lab.run_program("trainer/undecorated.py", MLFLOW_EXPERIMENT_NAME=server.experiment, **PATIENT)
    assert result.told["losses"] == pytest.approx(result.told["plain"])
    summary, (worker,) = lab.summary(), server.workers()
    assert (len(lab.recording().calls), summary.steps, summary.samples) == (1, 18, 66)
    assert worker.data.metrics["gpu_energy_J"] == pytest.approx(summary.gpu_energy_J, rel=1e-3)
    assert (worker.data.params["unread_keys"], "amp" in worker.data.params) == ("config.amp", False)
    (advice,) = [finding.advice for finding in summary.findings if finding.kind == "input_bound"]
    assert "In the trainer's YAML: set config.num_workers_dataloader=" in advice
    assert torch.load(lab.folder / "saved/last.pt")["epochs_done"] == 3


@pytest.mark.long
def test_a_compiled_model_has_a_plain_loops_losses_and_keys(lab):
    source = """
        import torch
        from scripted import tell
        from tiny_training import net, plain_losses, train
        from torch._dynamo.utils import counters
        done = train({"compile": True, "shuffle_train": False}, checkpoints_location="saved")
        net().load_state_dict(torch.load("saved/last.pt")["model"])
        tell(losses=done.logger.metrics["train_loss"], plain=plain_losses(), graphs=counters["stats"]["unique_graphs"])
    """
    told = lab.spawn(sys.executable, lab.write("train.py", source)).finish().told
    assert (told["losses"], told["graphs"]) == (pytest.approx(told["plain"], rel=1e-4), 1)


def run_config(lab, name, *overrides, ranks=1):
    command = [PROGRAMS / "cuda/timed_config.py", ROOT / f"configs/{name}.yaml", "logger=null", *overrides]
    job = CudaLab(lab).python(*torchrun(ranks) * (ranks > 1), *command, gpus=ranks, speed=0.02, **PATIENT)
    assert "no effect" not in job.process.stderr
    if job.truth:
        assert job.summary.gpu_energy_J == pytest.approx(job.truth.energy_J, rel=0.01)
    return job.summary


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shipped_config_gets_its_energy_and_counts(lab, name):
    overrides, counts = CONFIGS[name]
    summary = run_config(lab, name, *overrides)
    assert (summary.steps, summary.samples, summary.tokens) == counts


def test_fsdp_on_two_gpus(lab):
    summary = run_config(lab, "language-model", "strategy=fsdp", "checkpoints_location=saved", ranks=2)
    assert (summary.strategy, summary.steps, summary.samples) == ("torch-fsdp", 15, 960)
    assert torch.load(lab.folder / "saved/last.pt")["model"]["lm_head.weight"].shape == (256, 64)
