"""`run -- COMMAND` and `attach`: one job, with the right ranks on the right GPUs, however it is launched."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from tests.support.jobs import CLI, JOB_S, ON_GPU, PLAIN, RANKS, WATTS, check_one_job
from tests.support.lab import PROGRAMS, nvidia_uuid
from tests.support.programs import free_port, require_program
from tests.support.waiting import wait_until


@pytest.fixture
def tracker(lab, server):
    lab.gpus(4, watts=WATTS)
    lab.env["MLFLOW_EXPERIMENT_NAME"] = lab.env["EXPERIMENT"]
    return server


def torchrun(ranks=2):
    return f"torchrun --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"


def test_a_shell_script_around_helpers_and_torchrun(lab, tracker):
    lab.write("prepare.py", "import time; time.sleep(1)")
    script = lab.write(
        "train.sh",
        f"""
        #!/bin/bash
        set -e
        export PYTHONPATH=$PWD:{PROGRAMS.parent / "support/importable"}:{PROGRAMS.parents[1]}
        python -c 'print("a port")'
        python prepare.py
        {torchrun()} {RANKS} launched
        python prepare.py
        """,
    )
    script.chmod(0o755)
    lab.cli("run", "--name", "first try", "./train.sh")
    summary = check_one_job(lab, tracker, [0, 1])
    assert (summary.complete, len(summary.ranks), summary.knows_all_ranks) == (True, 2, True)
    assert summary.launch_s > 2  # The two preparations are in the total.
    assert all(any(each.location.startswith("ranks.py:") for each in rank.idle) for rank in summary.ranks)
    assert (tracker.job().info.run_name, summary.job_id[:10]) == ("first try", "first_try-")
    for name in (summary.job_id, "first try"):
        assert summary.job_id in lab.cli("summary", name).stdout


@pytest.mark.parametrize(
    ("words", "gpus"),
    [
        (["python", RANKS, "alone"], [0]),
        (["--", "bash", "-c", f"python {PLAIN} {2 * JOB_S}; true"], [0]),
        (["--", "accelerate", "launch", "--cpu", "--num_processes", 1, RANKS, "accelerate"], [0]),
        ([RANKS, "spawn"], [0, 1]),
        pytest.param(["--", "python", RANKS, "spawn"], [0, 1], marks=pytest.mark.long),
        pytest.param([RANKS, "fabric"], [0, 1], marks=pytest.mark.long),
        pytest.param([RANKS, "notebook"], [0, 1], marks=pytest.mark.long),
    ],
    ids=["python", "no framework", "accelerate", "spawn", "spawn as a command", "Fabric", "notebook_launcher"],
)
def test_each_shape_is_one_job(lab, tracker, words, gpus):
    lab.cli("run", *words)
    summary = check_one_job(lab, tracker, gpus)
    assert summary.complete
    assert all(rank.idle for rank in summary.ranks)


@pytest.mark.long
def test_pods_that_set_rank_and_spawn(lab, tracker):
    pods = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for pod in [
        lab.spawn(*CLI, "run", RANKS, "spawn", **pods, RANK=pod, CUDA_VISIBLE_DEVICES=f"{2 * pod},{2 * pod + 1}")
        for pod in range(2)
    ]:
        pod.finish()
    check_one_job(lab, tracker, [0, 1, 2, 3])


@pytest.mark.long
def test_one_torchrun_on_each_node(lab, tracker):
    words = [*torchrun(1).split(), "--nnodes", 2, "--node-rank"]
    for node in [
        lab.spawn(*CLI, "run", "--", *words, node, PLAIN, JOB_S, CUDA_VISIBLE_DEVICES=node) for node in range(2)
    ]:
        node.finish()
    check_one_job(lab, tracker, [0, 1])


@pytest.mark.parametrize("launcher", [["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"], ["mpiexec.hydra"]])
def test_mpi(lab, tracker, launcher):
    require_program(launcher[0])
    lab.cli("run", "--", *launcher, "-n", 2, "python", PLAIN, JOB_S)
    check_one_job(lab, tracker, [0, 1])


@pytest.mark.long
def test_a_monitor_around_spawn_does_not_claim_every_rank(lab, tracker):
    lab.run(
        f"""
        import runpy, sys
        from itwin_profile import GPUMonitor
        from itwin_profile.loggers import MLFlowLogger

        sys.path.insert(0, "{RANKS.parent}")
        import ranks, torch

        if __name__ == "__main__":
            with GPUMonitor(MLFlowLogger()):
                torch.multiprocessing.spawn(ranks.join_and_train, (2,), nprocs=2)
        """
    )
    assert tracker.job().data.tags["job_missing_ranks"] == "unknown"
    assert "ranks that this job lacks" in lab.cli("summary").stdout


def test_a_program_that_we_cannot_enter_gets_its_own_gpu(lab, server):
    lab.gpus(3)
    told = lab.cli("run", "--experiment-name", lab.env["EXPERIMENT"], "--", "python", "-S", ON_GPU, 2, JOB_S).told
    (gpu,) = (summary := lab.summary()).gpus
    assert (gpu.uuid, summary.knows_all_ranks) == (nvidia_uuid(2), False)
    assert gpu.energy_J == pytest.approx(told["true_J"] + 122 * (gpu.duration_s - told["true_s"]), rel=0.02)
    assert pytest.approx(server.values(server.workers()[0], "gpu_power_W")[0], rel=0.05) == 500


def test_with_no_process_listed_the_visible_gpus_are_measured(lab, tracker):
    lab.cli("run", "--", "sleep", JOB_S, CUDA_VISIBLE_DEVICES="1,3")
    summary = lab.summary()
    assert [gpu.uuid for gpu in summary.gpus] == [nvidia_uuid(1), nvidia_uuid(3)]
    assert tracker.job().data.metrics["job_gpu_energy_J"] == pytest.approx(900 * summary.duration_s, rel=0.02)
    assert "a guess" in summary.gpus[0].quality[-1]


def test_a_program_beside_the_python_rank_becomes_one_more(lab, server):
    lab.gpus(3)
    script = f"python {ON_GPU} 0 5 & sleep 2; python -S {ON_GPU} 2 3; wait"
    lab.cli("run", "--experiment-name", lab.env["EXPERIMENT"], "--", "bash", "-c", script)
    summary = lab.summary()
    assert [(gpu.uuid, gpu.ranks) for gpu in summary.gpus] == [(nvidia_uuid(0), [0]), (nvidia_uuid(2), [1])]
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(summary.gpu_energy_J)


def test_scripts_side_by_side_are_one_job_whose_gpu_counts_once(lab, tracker):
    process = lab.spawn(
        *CLI, "run", "--", "bash", "-c", f"python {RANKS} alone & python {RANKS} alone; wait", SECONDS_OF_TRAINING=8
    )
    process.finish()
    summary = lab.summary()
    assert [(gpu.ranks, gpu.shared) for gpu in summary.gpus] == [([0, 1], True)]
    assert tracker.job().data.metrics["job_gpu_energy_J"] == pytest.approx(150 * summary.duration_s, rel=0.02)
    assert len(tracker.workers()) == 2


@pytest.mark.parametrize("is_for_the_group", [False, True])
def test_a_signal_arrives_once(lab, is_for_the_group):
    lab.gpus()
    process = lab.spawn(
        *CLI, "run", "--offline", "--", "python", PROGRAMS / "commands/counts_signals.py", int(signal.SIGUSR1)
    )
    process.wait_to_be_told("started")
    for count in (1, 2):
        (os.killpg if is_for_the_group else os.kill)(process.pid, signal.SIGUSR1)
        wait_until(lambda count=count: process.told.get("got", 0) >= count, "the signal")
        time.sleep(0.3)  # A second one would come within 50 ms.
    (lab.folder / "enough").touch()
    assert process.finish().told["got"] == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "KILLED"), (signal.SIGKILL, "KILLED")])
def test_a_killed_command_ends_as_killed_with_its_total(lab, tracker, number, status):
    process = lab.spawn(*CLI, "run", "--", "python", PLAIN, 100)
    process.wait_to_be_told("training_0")
    wait_until(lambda: lab.recorded_s() >= JOB_S, "some samples")
    process.popen.send_signal(number)
    process.finish(-number)
    wait_until(lambda: not lab.processes(), "every process to end")
    check_one_job(lab, tracker, [0], status)


def test_a_command_that_fails_after_training_fails_the_job(lab, tracker):
    lab.cli("run", "--", "bash", "-c", f"python {RANKS} alone; exit 9", exit_code=9)
    assert check_one_job(lab, tracker, [0], "FAILED").failed


def test_a_rank_that_fails_does_not_wait_for_the_tracker(lab, proxy, server):
    lab.gpus(2, watts=WATTS)
    proxy.fault = "hang"
    ranks = [
        lab.spawn(*CLI, "run", "--experiment-name", lab.env["EXPERIMENT"], PLAIN, 200, RANK=rank, WORLD_SIZE=2)
        for rank in range(2)
    ]
    ranks[1].wait_to_be_told("training_1")
    (lab.folder / "fail").touch()
    ranks[1].finish(3)
    assert any("itwin-profile-sampler" in each.cmdline() and each.ppid() != ranks[0].pid for each in lab.processes())
    proxy.fault = None
    ranks[0].popen.terminate()
    wait_until(lambda: not lab.processes(), "the samplers to deliver")
    assert lab.summary().failed


def test_the_command_has_the_terminal(lab):
    lab.gpus()
    ours, theirs = pty.openpty()
    script = 'test -t 0 && test -t 1 && read word </dev/tty && echo "got $word" && exec sleep 100'
    command = ["setsid", "--ctty", *CLI, "run", "--offline", "--", "bash", "-c", script]
    process = subprocess.Popen(command, cwd=lab.folder, env=lab.env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.write(ours, b"typed\n")
    shown = b""
    while b"got typed" not in shown:
        shown += os.read(ours, 1000)
    os.write(ours, b"\x03")
    assert process.wait() == -signal.SIGINT


@pytest.mark.parametrize(
    ("word", "exit_code", "complaint"), [("nosuch", 127, "no script or command"), ("a.sh", 126, "bash a.sh")]
)
def test_a_command_that_cannot_run(lab, word, exit_code, complaint):
    lab.write("a.sh", "true")
    assert complaint in lab.cli("run", "--", word, exit_code=exit_code).stderr


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_attach_measures_the_gpus_of_a_running_job_and_its_children(lab, server, is_interrupted):
    lab.gpus(3)
    job = lab.spawn("bash", "-c", f"{sys.executable} {ON_GPU} 1 100 & until [ -e enough ]; do sleep 0.1; done")
    job.wait_to_be_told("on_gpu")
    attach = lab.spawn(*CLI, "attach", "--pid", job.pid, "--experiment-name", lab.env["EXPERIMENT"])
    wait_until(lambda: lab.recorded_s() > JOB_S, "samples")
    assert "idle causes are not available" in attach.stderr
    attach.popen.send_signal(signal.SIGINT) if is_interrupted else (lab.folder / "enough").touch()
    attach.finish()
    (gpu,) = lab.summary().gpus
    assert (gpu.uuid, gpu.shared, server.job().info.status) == (nvidia_uuid(1), False, "FINISHED")
    assert server.job().data.metrics["job_gpu_energy_J"] == pytest.approx(500 * gpu.duration_s, rel=0.02)
    assert (job.popen.poll() is None) == is_interrupted


def test_attach_refuses_a_process_that_is_not_there(lab):
    assert "no running process" in lab.cli("attach", "--pid", 2**22 + 1, exit_code=2).stderr


def test_sync_names_the_other_jobs_and_all_sends_them(lab, tracker):
    for name in ("a", "b", "c"):
        lab.cli("run", "--offline", "--job-id", name, PLAIN, 0.5)
    assert "also has a, b" in lab.cli("sync", "itwin-profile").stderr
    lab.cli("sync", "a")
    assert len(tracker.runs()) == 4
    lab.cli("sync", "--all")
    assert sorted(run.info.run_name for run in tracker.runs() if "job_gpu_energy_J" in run.data.metrics) == list("abc")
