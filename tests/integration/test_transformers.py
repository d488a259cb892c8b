"""The Hugging Face callback, on a tiny model made from a config."""

import sys

import numpy as np
import pytest

from tests.support.lab import ROOT, nvidia_uuid
from tests.support.readback import tensorboard_values

MODEL = """
    import time, simgpu, torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
    from scripted import tell

    class Texts(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            time.sleep(0.03)
            tokens = torch.arange(8)
            return {"input_ids": tokens, "labels": tokens, "attention_mask": (tokens < 6).long()}

    def trainer(callbacks, report_to="none", **options):
        config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=2, num_train_epochs=2, use_cpu=True, disable_tqdm=True,
            report_to=report_to, **options,
        )
        return Trainer(GPT2LMHeadModel(config), arguments, train_dataset=Texts(), eval_dataset=Texts(), callbacks=callbacks)
"""


def test_the_example_then_evaluation_an_exception_and_a_resume(lab):
    lab.gpus(watts=[200])
    result = lab.run(f"""{MODEL}
    import runpy
    from itwin_profile.integrations.transformers import GPUMonitorCallback
    from itwin_profile.monitor import running_monitor

    runpy.run_path("{ROOT}/examples/huggingface_callback.py")

    whole = trainer([GPUMonitorCallback(savedir="whole")], gradient_accumulation_steps=3, eval_strategy="epoch")
    whole.train()
    whole.evaluate()
    whole.predict(Texts())
    tell(hooks=len(whole.model._forward_pre_hooks), running=running_monitor() is not None)

    class Breaks(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 5:
                raise ValueError("bad batch")

    callback = GPUMonitorCallback(savedir="resumed")
    options = dict(save_steps=4, include_num_input_tokens_seen="non_padding")
    try:
        trainer([Breaks(), callback], **options).train()
    except ValueError:
        while running_monitor() is not None:
            time.sleep(0.05)
    trainer([callback], **options).train(resume_from_checkpoint="out/checkpoint-4")

    first, second = (trainer([Breaks(), GPUMonitorCallback(savedir=name)]) for name in ("caught", "uncaught"))
    try:
        first.train()
    except ValueError:
        second.train()
    """, exit_code=1)  # fmt: skip
    example = lab.summary()
    assert (example.tokens, example.samples, example.steps) == (2 * 512 * 32, 2 * 512, 2 * 64)
    assert example.energy_per_token_J == pytest.approx(200 * example.duration_s / example.tokens, rel=0.1)
    assert "32768 tokens; joules per token: 0." in result.stdout
    power = tensorboard_values(lab.folder / "tiny-gpt/runs/tensorboard/gpu-rank-0", "gpu_power_W")
    assert np.median(power) == pytest.approx(200, rel=0.15)

    whole = lab.summary("whole")
    assert {phase.path: phase.count for phase in whole.phases} == {"epoch": 2, "evaluation": 4}
    assert (whole.steps, whole.samples, whole.tokens, whole.complete) == (8, 48, 48 * 8, True)
    assert result.told == {"hooks": 0, "running": False}

    resumed = lab.summary("resumed")
    assert [call.outcome for call in lab.recording("resumed").streams] == ["raised", "returned"]
    assert (resumed.steps, resumed.tokens) == (5 + 20, (5 + 20) * 2 * 6)
    for savedir in ("caught", "uncaught"):
        assert [call.outcome for call in lab.recording(savedir).streams] == ["raised"]
        assert lab.summary(savedir).steps == 5
    assert "training goes on" not in result.stderr


def test_an_unedited_script_under_torchrun_gets_its_run_tokens_and_idle_causes(lab, store):
    lab.gpus(2)
    script = lab.write(
        "train.py",
        f"""{MODEL}
    class Works(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            simgpu.boards()[args.process_index].work(0.05)

    made = trainer([Works()], report_to="mlflow", ddp_backend="gloo")
    tell(callbacks=[type(each).__name__ for each in made.callback_handler.callbacks])
    made.train()
    """,
    )
    command = ["--no-python", sys.executable, "-m", "itwin_profile", "run", "--flush-timeout", 90, script]
    callbacks = lab.torchrun(2, *command).finish().told["callbacks"]

    assert (callbacks.count("Works"), callbacks.count("GPUMonitorCallback")) == (1, 1)
    job, workers, summary = store.job(), store.workers(), lab.summary()
    assert "train_loss" in job.data.metrics
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J, rel=1e-4)
    assert [len(store.values(run, "epoch_energy_per_token_J")) for run in workers] == [2, 2]
    assert all(store.values(run, "gpu_power_W") for run in workers)
    assert [(gpu.uuid, gpu.ranks) for gpu in summary.gpus] == [(nvidia_uuid(0), [0]), (nvidia_uuid(1), [1])]
    assert summary.tokens == 2 * 24 * 8
    assert any(cause.cause == "data loading" and cause.location.startswith("train.py:") for cause in summary.idle)
