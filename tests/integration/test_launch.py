"""Many nodes, on torchrun."""

import sys
import time
from pathlib import Path

import pytest

from tests.support.lab import PROGRAMS, ROOT, nvidia_uuid
from tests.support.programs import free_port
from tests.support.waiting import wait_until


@pytest.mark.long
def test_a_stock_lightning_script_on_two_nodes_of_two_ranks(lab, server):
    import torch

    boards = lab.gpus(4, watts=[1] * 4)  # Next to nothing while idle, but enough to keep the counters moving.
    script = PROGRAMS / "lightning/stock.py"
    env = {"SLURM_JOB_ID": 41, "SLURM_GPUS_ON_NODE": 2, "MASTER_PORT": free_port(), "ITWIN_PROFILE_FLUSH_TIMEOUT": 90}
    env.update(PATH=f"{PROGRAMS / 'launch/bin'}:{lab.env['PATH']}", ITWIN_PROFILE_FINISH_TIMEOUT=200)
    result = lab.spawn("bash", ROOT / "examples/multinode.sbatch", script, **env).finish()

    job, workers, summary = server.job(), server.workers(), lab.summary()
    calls, offset_s = sorted(lab.recording().calls, key=lambda call: call.global_rank), time.time() - time.monotonic()
    truth_J = [
        boards[index].joules_at(call.ended_at - offset_s) - boards[index].joules_at(call.start.unix_time - offset_s)
        for index, call in zip((0, 1, 3, 2), calls, strict=True)
    ]
    assert [run.info.run_name for run in workers] == [f"worker_{rank}" for rank in range(4)]
    assert {gpu.uuid: gpu.ranks for gpu in summary.gpus} == {
        nvidia_uuid(index): [rank] for rank, index in enumerate((0, 1, 3, 2))
    }
    assert [run.data.metrics["gpu_energy_J"] for run in workers] == pytest.approx(truth_J, rel=0.02)
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(sum(truth_J), rel=0.02)
    print(f"simulated driver: {job.data.metrics['job_gpu_energy_J']:.2f} J against a true {sum(truth_J):.2f} J")

    assert "TCPStore" not in result.stderr

    best = str(lab.folder / "saved/epoch=3-step=8.ckpt")
    assert torch.load(best, weights_only=False)["state_dict"]["layer.weight"].shape == (1, 2)
    for node, prefix in enumerate(["", "node_1/"]):
        assert f"node {node}: best val_loss 0, checkpoint {best}" in result.stdout
        logged = [job.data.tags[prefix + name] for name in ("monitor", "best_model_score", "best_model_path")]
        assert logged == ["val_loss", "0.0", best]


@pytest.mark.long
def test_the_example_passes_a_servable_module_and_shares_out_the_gpus(lab):
    lab.gpus(2)
    result = lab.spawn(sys.executable, ROOT / "examples/trainer_script.py", ITWIN_PROFILE_OFFLINE=True).finish()
    assert result.stderr.count("Your model is servable") == 1
    printed = dict(line.split(": ") for line in result.stdout.splitlines()[-3:])
    assert float(printed["best val_loss"]) < 1
    assert Path(printed["checkpoint"]).is_file()
    summary = lab.summary(printed["recording"])
    assert [(gpu.uuid, gpu.ranks) for gpu in summary.gpus] == [(nvidia_uuid(0), [0]), (nvidia_uuid(1), [1])]


def test_sanity_serving_fails_a_module_that_is_not_servable_under_lightning_cli(lab):
    lab.gpus()
    script = PROGRAMS / "lightning/not_servable.py"
    told = lab.run_program("launch/sanity_serving.py", script).told
    assert "should be subclass of ServableModule" in told.pop("error")
    assert told == {"extra": "5", "runner": "node 0", "torchrun": 1, "finished": False, "paths": [None]}


@pytest.mark.parametrize("apart", [False, True], ids=["all nodes from one command", "a command per node"])
def test_when_a_node_fails_the_others_stop_and_what_was_measured_is_kept(lab, apart):
    lab.gpus(2, watts=[100, 300])
    script = PROGRAMS / "launch/rank_1_fails.py"
    command = [sys.executable, "-m", "itwin_profile", "run", "--offline", "--num-nodes", 2]
    if apart:
        command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--node-rank"]
        nodes = [lab.spawn(*command, node, script, CUDA_VISIBLE_DEVICES=node) for node in range(2)]
    else:
        nodes = [lab.spawn(*command, script, "--m")]
    for node in nodes:
        account = node.finish(exit_code=1 if apart else 3).stderr.partition("itwin-profile: node 1 failed: rank 1 ")[2]
        assert ("ZeroDivisionError" if apart else "exited with 3") in account
        assert "itwin-profile sync" in account
    wait_until(lambda: not lab.processes(), "every process to end")
    summary = lab.summary()
    assert summary.failed
    assert [gpu.mean_power_W for gpu in summary.gpus] == pytest.approx([100, 300], rel=0.1)
