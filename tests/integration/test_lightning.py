"""The Lightning callback, in real trainers."""

import sys
from importlib.metadata import version

import numpy as np
import pytest

from tests.support.lab import ROOT, nvidia_uuid
from tests.support.readback import csv_column, tensorboard_values
from tests.support.waiting import wait_until


def test_one_process_through_every_stage_a_failure_a_resume_and_the_cli(lab, store):
    lab.gpus(watts=[200])
    lab.write(
        "cli.yaml",
        """
        trainer:
          max_epochs: 1
          accelerator: cpu
          logger: false
          callbacks:
            - class_path: itwin_profile.integrations.lightning.GPUMonitorCallback
              init_args: {probing_interval: 0.25, savedir: from-yaml}
        """,
    )
    told = lab.run_program("lightning/every_stage.py")
    assert "cannot look inside); training goes on" in told.stderr
    told = told.told
    assert "Did you mean 'probing_interval'?" in told["refusal"]

    assert len(list((lab.folder / "all").iterdir())) == 1
    summary = lab.summary("all")
    counts = {phase.path: phase.count for phase in summary.phases}
    assert counts == {"sanity check": 1, "epoch": 2, "epoch/validation": 2, "validation": 1, "test": 1, "predict": 1}
    assert (summary.steps, summary.samples, summary.complete, summary.failed) == (10, 40, True, False)
    table = lab.folder / "logs/lightning_logs/version_0/gpu-rank-0/metrics.csv"
    assert csv_column(table, "gpu_energy_J")[-1] == pytest.approx(summary.gpu_energy_J, rel=0.01)
    assert len(csv_column(table, "epoch_duration_s")) == 2
    # The first epoch ends before the sampler has learnt its sensor, and may have no energy.
    per_sample_J = 200 * summary.epochs[1].duration_s / 20
    assert csv_column(table, "epoch_energy_per_sample_J")[-1] == pytest.approx(per_sample_J, rel=0.1)
    assert np.median(told["other"]) == pytest.approx(200, rel=0.1)

    run, summary = store.job(), lab.summary("resumed")
    assert told["raised"] == "bad batch"
    assert [call.outcome for call in lab.recording("resumed").streams] == ["raised", "returned"]
    steps = 17 if version("lightning") == "2.1.0" else 16  # The oldest release runs one more batch after resuming.
    assert (summary.job_id, summary.steps, run.info.status, store.workers()) == (run.info.run_id, steps, "FINISHED", [])
    energy = store.values(run, "gpu_energy_J")
    assert energy == sorted(energy)
    assert [energy[-1], run.data.metrics["job_gpu_energy_J"]] == pytest.approx([summary.gpu_energy_J] * 2, rel=1e-4)

    assert lab.recording("from-yaml").streams[0].start.settings.probing_interval == 0.25
    assert lab.summary("from-yaml").steps == 5


@pytest.mark.long
def test_the_example_logs_both_ddp_ranks_to_every_logger(lab, store):
    lab.gpus(2, watts=[100, 300])
    lab.spawn(sys.executable, ROOT / "examples/lightning_callback.py", ITWIN_PROFILE_FLUSH_TIMEOUT=90).finish()
    wait_until(lambda: not lab.processes(), "rank 1, which Lightning does not wait for")

    job, workers, summary = store.job(), store.workers(), lab.summary()
    assert "val_loss" in job.data.metrics
    assert [run.info.run_name for run in workers] == ["worker_0", "worker_1"]
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J, rel=1e-4)
    assert [(gpu.uuid, gpu.ranks) for gpu in summary.gpus] == [(nvidia_uuid(0), [0]), (nvidia_uuid(1), [1])]
    assert (summary.strategy, summary.samples) == ("ddp", 10 * 512)
    for rank, watts in enumerate([100, 300]):
        for power in (
            store.values(workers[rank], "gpu_power_W"),
            csv_column(lab.folder / f"logs/csv/version_0/gpu-rank-{rank}/metrics.csv", "gpu_power_W"),
            tensorboard_values(lab.folder / f"logs/tb/version_0/tensorboard/gpu-rank-{rank}", "gpu_power_W"),
        ):
            assert np.median(power) == pytest.approx(watts, rel=0.15)


@pytest.mark.long
def test_ddp_spawn_under_pytorch_lightning_with_wandb(lab):
    lab.gpus(2, watts=[100, 300])
    lab.run_program("lightning/ddp_spawn.py", LIGHTNING_PACKAGE="pytorch_lightning")
    summary = lab.summary()
    assert (summary.complete, summary.world_size, summary.samples) == (True, 2, 40)
    assert [gpu.mean_power_W for gpu in summary.gpus] == pytest.approx([100, 300], rel=0.1)
    logs = [path.read_bytes() for path in lab.folder.glob("wandb/offline-run-*/*.wandb")]
    with_samples = [log for log in logs if b"gpu_power_W" in log and b"spawned" in log]
    assert sorted(rank for rank in (0, 1) for log in with_samples if b"gpu_%d" % rank in log) == [0, 1]
