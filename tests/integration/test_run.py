"""`itwin-profile run` on one node: the script cannot tell, and it gets its run."""

import signal
import subprocess
import sys

import pytest

from tests.support.lab import PROGRAMS, ROOT, nvidia_uuid
from tests.support.waiting import wait_until

RUN = (sys.executable, "-m", "itwin_profile", "run")


@pytest.mark.parametrize(
    ("program", "ending", "outcome"),
    [
        (["tools/__main__.py"], "return", "returned"),
        (["tools/__main__.py"], "exception", "raised"),
        (["tools/__main__.py"], "interrupt", "raised"),
        (["tools"], "message", "raised"),
        (["-m", "tools"], "exit code", "raised"),
    ],
)
def test_a_script_behaves_as_under_plain_python(lab, program, ending, outcome):
    lab.gpus()
    lab.copy_program("run/introspects.py", "tools/__main__.py")
    lab.write("neighbour.py" if "-m" in program else "tools/neighbour.py", "")
    arguments = [*program, "--lr", "0.1", "--help", "--", "two words", "--savedir", "-m", ending]
    plain, measured = (
        subprocess.run(
            [*command, *arguments], cwd=lab.folder, env=lab.env, input="typed", text=True, capture_output=True
        )
        for command in ([sys.executable], [*RUN, "--offline"])
    )
    assert "typed" in plain.stdout
    assert (measured.returncode, measured.stdout) == (plain.returncode, plain.stdout)
    scripts_own = [line for line in measured.stderr.splitlines() if not line.startswith("itwin-profile: ")]
    assert scripts_own == plain.stderr.splitlines()
    assert [stream.outcome for stream in lab.recording().streams] == [outcome]


def test_sigterm_ends_the_script_and_the_recording_is_kept(lab):
    lab.gpus(watts=[200])
    process = lab.spawn(*RUN, PROGRAMS / "run/sleeps_on.py")
    process.wait_to_be_told("started")
    process.popen.terminate()
    process.finish(-signal.SIGTERM)
    wait_until(lambda: not lab.processes(), "the sampler to close its recording")
    assert lab.summary().gpu_energy_J > 150


def test_plain_pytorch_gets_a_new_run_and_idle_causes(lab, store):
    (board,) = lab.gpus()
    lab.cli(
        "run", "--experiment-name", "mine", "--flush-timeout", 90, ROOT / "examples/stock_pytorch.py", "--epochs", 1
    )
    job, summary = store.job(), lab.summary()
    assert (store.client.get_experiment(job.info.experiment_id).name, job.info.status) == ("mine", "FINISHED")
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(board.card.idle_watts * summary.duration_s, rel=0.02)
    assert store.values(store.workers()[0], "gpu_utilization_percent")
    loading = next(cause for cause in summary.idle if cause.cause == "data loading")
    assert loading.location.startswith("stock_pytorch.py:")


@pytest.mark.long
def test_ranks_under_srun_join_the_run_that_rank_0_opens_late(lab, store):
    lab.gpus(2, watts=[100, 300])
    script = PROGRAMS / "run/opens_a_run_late.py"
    slurm = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2}
    command = [*RUN, "--warmup-time", 0, "--flush-timeout", 90, script, lab.env.pop("MLFLOW_TRACKING_URI")]
    for rank in [lab.spawn(*command, **slurm, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in range(2)]:
        rank.finish()
    job = store.job()
    assert (job.info.run_name, job.info.status) == ("opened late", "FINISHED")
    first_points = [store.history(run, "gpu_power_W")[0] for run in store.workers()]
    assert [point.value for point in first_points] == pytest.approx([100, 300], rel=0.1)
    assert all(point.timestamp < job.info.start_time for point in first_points)
    assert not (lab.folder / "mllogs").exists()


@pytest.mark.long
def test_ranks_that_lightning_launches_are_measured_and_loader_workers_are_not(lab, store):
    lab.gpus(3, watts=[100, 300, 500])
    script = PROGRAMS / "lightning/launches_its_ranks.py"
    path = f"{PROGRAMS / 'run/site'}:{lab.env['PYTHONPATH']}"
    result = lab.cli("run", "--flush-timeout", 90, script, PYTHONPATH=path)

    job, summary = store.job(), lab.summary()
    assert [run.info.run_name for run in store.workers()] == ["worker_0", "worker_1"]
    assert job.data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J, rel=1e-4)
    assert [(gpu.uuid, gpu.ranks) for gpu in summary.gpus] == [(nvidia_uuid(0), [0]), (nvidia_uuid(1), [1])]
    assert (summary.complete, summary.samples) == (True, 32)
    places = sorted((call.global_rank, call.start.rank.world_size) for call in lab.recording().calls)
    assert places == [(0, 1), (0, 2), (1, 2)]  # Rank 0 keeps its time from before it started the other.
    assert sum(run.data.metrics["gpu_energy_J"] for run in store.workers()) == pytest.approx(
        summary.gpu_energy_J, rel=0.01
    )
    last = lab.folder / "checkpoints/epoch=1-step=4.ckpt"
    assert job.data.tags["best_model_path"] == str(last)
    assert f"nothing scored, last checkpoint {last}" in result.stderr
    for rank in ("rank 0", "rank 1"):
        expected = ["theirs", ["Own", "GPUMonitorCallback", "ResultCallback", "ModelCheckpoint"], 1]
        assert wait_until(lambda rank=rank: result.told.get(rank), rank) == expected


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["-m", "json.missing"], "there is no module 'json.missing'"),
        (["."], "has no __main__.py"),
        (["--probing-interval", "0", "train.py"], "probing_interval must be"),
        (["--backend", "nvidai", "train.py"], "Did you mean 'nvidia'?"),
        (["--num-nodes", "2", "missing.py"], "there is no script missing.py"),
        (["--num-nodes", "2", "--node-rank", "2", "train.py"], "node_rank must be a whole number from 0 to 1"),
    ],
)
def test_wrong_use_is_refused_before_the_script_runs(lab, arguments, complaint):
    lab.copy_program("run/prints.py", "train.py")
    result = lab.cli("run", *arguments, exit_code=2)
    assert complaint in result.stderr
    assert (result.stdout, lab.savedir.exists()) == ("", False)
