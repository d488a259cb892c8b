"""The Hugging Face callback, on a tiny model made from a config."""

import sys

import numpy as np
import pytest

from itwin_profile.integrations.transformers_flops import DenseTransformer, UnknownFlopsError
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
    assert (whole.steps, whole.samples, whole.tokens, whole.complete) == (8, 48, 48 * 6, True)
    assert (result.told["hooks"], result.told["running"]) == (0, False)
    flops_per_s = 6 * (832 + 2 * 8 * 8) * 8 * whole.steady.samples_per_s  # 832 weights, and 8 keys of width 8
    assert whole.steady.mfu_percent == pytest.approx(100 * flops_per_s / 1e9, rel=0.01)

    resumed = lab.summary("resumed")
    assert [call.outcome for call in lab.recording("resumed").streams] == ["raised", "returned"]
    assert (resumed.steps, resumed.tokens) == (5 + 20, (5 + 20) * 2 * 6)
    for savedir in ("caught", "uncaught"):
        assert [call.outcome for call in lab.recording(savedir).streams] == ["raised"]
        assert lab.summary(savedir).steps == 5
    assert "training goes on" not in result.stderr


@pytest.mark.long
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
    assert summary.tokens == 2 * 24 * 6  # without the padding
    loading = [cause.location for cause in summary.idle if cause.cause == "data loading"]
    assert line_of("huggingface/tiny_gpt.py", "# LOAD") in loading


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def small_model(kind, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **changes), attn_implementation="eager")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("llama", {"intermediate_size": 80}),
        ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    ],
)
def test_the_count_of_flops_is_what_torch_counts(kind, changes):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model, tokens = small_model(kind, **changes), torch.ones(3, 16, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens).loss.backward()
    assert DenseTransformer.of(model).flops({"input_ids": tokens}) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_no_flops_are_counted_where_the_count_would_not_hold():
    from transformers import ViTConfig, ViTModel

    frozen = small_model("gpt2")
    frozen.transformer.h[0].requires_grad_(False)
    models = {
        "frozen": frozen,
        "experts": small_model("mixtral", intermediate_size=8, num_key_value_heads=2),
        "a layer of the kind": ViTModel(ViTConfig(**SMALL)),
    }
    for reason, model in models.items():
        with pytest.raises(UnknownFlopsError, match=reason):
            DenseTransformer.of(model)
