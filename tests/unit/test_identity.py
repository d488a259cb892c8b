"""Which rank a process is, and which job it belongs to."""

from pathlib import Path

import pytest

from itwin_profile.common.ranks import Rank, discover_rank, rank_in_group
from itwin_profile.recording import job_id
from itwin_profile.settings import Settings

SRUN = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_STEP_ID": "0"}
TORCHRUN = {"RANK": "6", "LOCAL_RANK": "2", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "GROUP_RANK": "1"}
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "3", "LOCAL_RANK": "1", "SIZE": "4", "LOCAL_SIZE": "2"}.items()
}
HOROVOD = {"HOROVOD_RANK": "1", "HOROVOD_LOCAL_RANK": "1", "HOROVOD_SIZE": "2", "HOROVOD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, Rank()),
        ({"RANK": "first"}, Rank()),
        (TORCHRUN, Rank(6, 2, 8, True)),
        (SRUN, Rank(5, 1, 8, True)),
        ({**SRUN, **TORCHRUN}, Rank(6, 2, 8, True)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, Rank()),
        (MPI, Rank(3, 1, 4, True)),
        ({"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, Rank(3, 1, 4, True)),
        ({**SRUN, **MPI}, Rank(3, 1, 4, True)),
        ({**MPI, **HOROVOD}, Rank(1, 1, 2, False)),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2", "NODE_RANK": "0"}, Rank(1, 1, 2, False)),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "4", "NODE_RANK": "1"}, Rank(3, 1, 4, True)),
        ({"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "CROSS_RANK": "1", "LOCAL_SIZE": "2"},
         Rank(3, 1, 4, True)),
        ({"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "NODE_RANK": "1", "LOCAL_WORLD_SIZE": "1"},
         Rank(1, 0, 2, True)),
    ],
    ids=[
        "alone", "nonsense", "torchrun", "srun", "srun torchrun", "batch script", "mpirun", "MPICH",
        "mpirun in Slurm",
        "Horovod on MPI", "Lightning", "Lightning on two nodes", "DeepSpeed", "Ray Train",
    ],
)  # fmt: skip
def test_rank_discovery(env, expected):
    assert discover_rank(env) == expected


@pytest.fixture
def launch(tmp_path):
    def launch(env, rank=0, calls=1, job_run_id=None, **settings):
        """The ids that a new process derives for its calls."""
        job_id._calls_in_this_process.clear()
        checked = Settings.resolve({"savedir": tmp_path / f"node-{rank}", **settings})
        return [job_id.identify_job(checked, Rank(rank, 0, 2), job_run_id, env).job_id for _ in range(calls)]

    return launch


def test_the_setting_comes_before_the_job_run_and_that_before_the_launcher(launch):
    env = {"SLURM_JOB_ID": "7"}
    assert launch(env, job_run_id="abc", job_id="mine") + launch(env, job_run_id="abc") == ["mine", "abc"]


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"},
        {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"},
        {"PMIX_NAMESPACE": "12345"},
    ],
)
def test_ranks_agree_and_launches_differ(launch, env):
    first, second = ([launch(env, rank, calls=2) for rank in (0, 1)] for _ in range(2))
    assert first[0] == first[1]
    assert second[0] == second[1]
    assert len({*first[0], *second[0]}) == 4


def test_a_requeued_job_keeps_its_id_and_other_tasks_and_steps_do_not_share_it(launch):
    env = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2", "SLURM_STEP_ID": "0"}
    assert launch(env) == launch({**env, "SLURM_RESTART_COUNT": "1"}) == ["slurm-7_2.0"]
    assert launch({**env, "SLURM_ARRAY_TASK_ID": "3"}) + launch({**env, "SLURM_STEP_ID": "1"}) == [
        "slurm-7_3.0",
        "slurm-7_2.1",
    ]


def test_a_restart_that_only_another_node_counts_stays_in_its_job(launch, monkeypatch):
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "TORCHELASTIC_ERROR_FILE": "/tmp/a/attempt_0/0/error.json"}
    job_ids = []
    for agent, session in [("a", 11), ("a", 12), ("a", 12), ("b", 13)]:
        monkeypatch.setattr(job_id.os, "getsid", lambda pid, session=session: session)
        monkeypatch.setattr(job_id, "_group_of", lambda rank, env: "group")
        job_ids += launch({**env, "TORCHELASTIC_ERROR_FILE": f"/tmp/{agent}/attempt_0/0/error.json"})
    assert job_ids == ["slurm-7.0", "slurm-7.0", "slurm-7.0-2", "slurm-7.0-3"]


def test_pals_gives_the_local_rank():
    env = {"PMI_RANK": "5", "PMI_SIZE": "8", "PMI_LOCAL_RANK": "1", "PMI_LOCAL_SIZE": "4"}
    assert discover_rank(env) == Rank(5, 1, 8, True)
    assert rank_in_group(5, 8, {"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1"}).local_rank == 1


@pytest.mark.parametrize(("task", "size"), [(b"/bin/bash\0", 1), (b"python\0train.py\0", 8)])
def test_a_shell_under_srun_with_a_terminal_is_one_process(monkeypatch, task, size):
    monkeypatch.setattr(Path, "read_bytes", lambda path: task)
    assert discover_rank({**SRUN, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}).world_size == size
