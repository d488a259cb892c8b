"""How the ranks of a job agree on its id, with no collective and no shared disk."""

import glob
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

from itwin_profile.common.files import publishing
from itwin_profile.common.launch import Launch
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.machine import digest, hold_on_machine
from itwin_profile.common.processes import ConnectedProcess
from itwin_profile.common.ranks import JobIdentity, Rank, is_spawned, launcher_rank, process_group
from itwin_profile.recording.layout import make_job_folder, new_id, rank_folder
from itwin_profile.settings import Settings

_STORE_TIMEOUT = timedelta(seconds=2)
_TORCH_IMPORT_TIMEOUT_S = 60
_ID_KEY = "itwin_profile/job_id"
_LAUNCHED_ID_KEY = "itwin_profile/launched_job_id"
_MAX_NAME_IN_ID = 48
_calls_in_this_process: Counter[str] = Counter()


def identify_job(
    settings: Settings,
    rank: Rank,
    job_run_id: str | None = None,
    env: Mapping[str, str] = os.environ,
    name: str | None = None,
) -> JobIdentity:
    """The setting, else the job of the `run` above, else the job run's id, else an id derived from the launcher."""
    launch = Launch.from_environment(env)
    if launch is not None and settings.job_id in (None, launch.job.job_id):
        return job_of_launch(launch, rank, env)
    if given := settings.job_id or job_run_id:
        return JobIdentity(_as_id(given), name=name)
    prefix = f"{_as_id(name).lstrip('.-')[:_MAX_NAME_IN_ID]}-".lstrip("-") if name else ""
    if (base := _slurm_launch(env) or _other_launch(rank, env)) is None:
        return JobIdentity(prefix + new_id(), name=name)
    attempt = f"{env.get('SLURM_RESTART_COUNT') or 0}.{env.get('TORCHELASTIC_RESTART_COUNT') or 0}"
    base = _requeued_step(prefix + base, Path(settings.savedir), rank, env) or prefix + base
    job_id, replaces_worker = _number(base, settings, rank, attempt, env)
    is_first = attempt == "0.0" and not replaces_worker
    return JobIdentity(job_id, _process_start_time() if is_first else None, env.get("SLURM_CLUSTER_NAME"), name)


def job_of_launch(launch: Launch, rank: Rank, env: Mapping[str, str] = os.environ) -> JobIdentity:
    """For a process below `run`. Each node may have a `run` of its own, and then the first to ask names the job."""
    if rank.world_size > 1 and (_spans_steps(env) if "SLURM_JOB_ID" in env else rank.multi_node or process_group()):
        with suppress_and_log("cannot ask the rendezvous store for the job's id"):
            return replace(launch.job, job_id=_propose(_LAUNCHED_ID_KEY, launch.job.job_id, env) or launch.job.job_id)
    return launch.job


def _group_of(rank: Rank, env: Mapping[str, str]) -> str:
    """The same for ranks that train together, and another for any that run beside them."""
    if "TORCHELASTIC_ERROR_FILE" in env and not rank.multi_node and not is_spawned():
        # <folder made for this launch>/attempt_<n>/<local rank>/error.json
        return digest(env["TORCHELASTIC_ERROR_FILE"].rsplit("/attempt_", 1)[0], env.get("TORCHELASTIC_RUN_ID", ""))
    if is_spawned() and not rank.multi_node:
        return f"children of {sys.modules['multiprocessing'].parent_process().pid}"
    if "GROUP_WORLD_SIZE" in env:
        return _rendezvous(env)
    if _is_under_mpirun(env):
        return digest(*(env.get(name, "") for name in ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME")))
    is_one_step = "SLURM_STEP_ID" in env and int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1) > 1
    return f"step {env['SLURM_STEP_ID']}" if is_one_step else f"port {env.get('MASTER_PORT')}"


def _slurm_launch(env: Mapping[str, str]) -> str | None:
    if "SLURM_JOB_ID" not in env:
        return None
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:
        job = f"{env.get('SLURM_ARRAY_JOB_ID', job)}_{env['SLURM_ARRAY_TASK_ID']}"
    if _is_under_mpirun(env):  # It starts the first node's ranks in the batch step, and the others in a new one.
        return f"slurm-{job}.mpi"
    return f"slurm-{job}.{_rendezvous(env) if _spans_steps(env) else env.get('SLURM_STEP_ID', 'batch')}"


def _requeued_step(base: str, savedir: Path, rank: Rank, env: Mapping[str, str]) -> str | None:
    """The id of the one step that a requeue cut off, if the script now does that work under another number."""
    job, _, step = base.rpartition(".")
    if env.get("SLURM_RESTART_COUNT", "0") == "0" or not step.isdecimal() or (savedir / base).exists():
        return None
    from itwin_profile.recording.reader import read_streams

    cut_off = []
    with suppress_and_log("cannot read the job's earlier attempts"):
        for folder in savedir.glob(f"{glob.escape(job)}.*"):
            # With the first and the last rank here the disk is shared, and every rank comes to the same answer.
            if folder.suffix[1:].isdecimal() and rank_folder(folder, rank.world_size - 1).exists():
                claims = rank_folder(folder, 0).glob("attempt-*")
                is_earlier = any(claim.stem != f"attempt-{env['SLURM_RESTART_COUNT']}" for claim in claims)
                if is_earlier and any(stream.outcome != "returned" for stream in read_streams(folder, 0)):
                    cut_off.append(folder.name)
    return cut_off[0] if len(cut_off) == 1 else None


def _is_under_mpirun(env: Mapping[str, str]) -> bool:
    return "OMPI_COMM_WORLD_RANK" in env or "MPI_LOCALRANKID" in env


def _spans_steps(env: Mapping[str, str]) -> bool:
    """Whether torchrun has more nodes than this Slurm step, as with one `srun` for each node."""
    step_nodes = env.get("SLURM_STEP_NUM_NODES") or (env.get("SLURM_NNODES") if "SLURM_STEP_ID" in env else 1)
    return step_nodes is not None and int(env.get("GROUP_WORLD_SIZE") or 1) > int(step_nodes)


def _rendezvous(env: Mapping[str, str]) -> str:
    run_id = env.get("TORCHELASTIC_RUN_ID", "none")
    return digest(env.get("MASTER_PORT", "") if run_id == "none" else run_id)[:8]


def _other_launch(rank: Rank, env: Mapping[str, str]) -> str | None:
    if rank.world_size == 1:
        return None
    if "TORCHELASTIC_ERROR_FILE" in env and not rank.multi_node:
        return f"torchrun-{_group_of(rank, env).replace(' ', '-')}"
    with suppress_and_log("cannot ask the rendezvous store for a job id; deriving one from its address"):
        if shared := _propose(_ID_KEY, new_id(), env):
            return shared
    if is_spawned() and launcher_rank(env).world_size == 1:
        return f"launch-{digest(_group_of(rank, env))}"
    names = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]
    names += ["HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT", "RAY_JOB_ID", "PALS_APID"]
    return f"launch-{digest(str(rank.world_size), *(env.get(name, '') for name in names))}"


def _propose(key: str, job_id: str, env: Mapping[str, str]) -> str | None:
    """Each rank proposes an id to torch's key-value store, and the first stands. None waits for another."""
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        arguments = (key, job_id, env["MASTER_ADDR"], env["MASTER_PORT"])
        if "torch" in sys.modules:
            return _propose_to_agent(*arguments)
        # The script must be the first to import torch, which reads variables that the script may set.
        helper = ConnectedProcess("rendezvous", _send_proposal, *arguments)
        try:
            return cast(str | None, helper.receive(_TORCH_IMPORT_TIMEOUT_S))
        finally:
            helper.close()
    if process_group() is None:
        return None
    store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return bytes(store.compare_set(key, "", job_id)).decode()


def _send_proposal(descriptor: int, *arguments: str) -> None:
    with suppress_and_log("cannot ask the rendezvous store for a job id"):
        Connection(descriptor).send(_propose_to_agent(*arguments))


def _propose_to_agent(key: str, job_id: str, address: str, port: str) -> str:
    store = import_module("torch.distributed").TCPStore(address, int(port), timeout=_STORE_TIMEOUT)
    return bytes(store.compare_set(key, "", job_id)).decode()


def _number(base: str, settings: Settings, rank: Rank, attempt: str, env: Mapping[str, str]) -> tuple[str, bool]:
    """Number the jobs of one launch: `base`, `base-2`... A requeued attempt counts from 1 again.

    Also returns whether this process takes the place of a worker that torchrun has ended.
    """
    savedir = Path(settings.savedir)
    is_in_slurm = "SLURM_JOB_ID" in env  # One step may hold several groups, which need not share a savedir.
    task = env.get("SLURM_TASK_PID") or env.get("MLFLOW_TRACKING_URI") or savedir
    while True:
        _calls_in_this_process[base] += 1
        number = _calls_in_this_process[base]
        job_id = base if number == 1 else f"{base}-{number}"
        if is_in_slurm and rank.world_size == 1 and not hold_on_machine(f"{job_id} {attempt} {task}"):
            continue
        folder = rank_folder(savedir / job_id, rank.global_rank)
        with suppress(OSError):  # The recording reports a disk that refuses.
            make_job_folder(folder.parent, settings.private_recording)
        if (
            is_in_slurm
            and rank.world_size > 1
            and not _is_first_group(savedir / job_id / f".group-{attempt}", rank, env)
        ):
            continue
        claim, worker = folder / f"attempt-{attempt}", _torchrun_worker(env)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with claim.open("x") as file:
                file.write(worker)
        except OSError as error:
            if isinstance(error, FileExistsError) and claim.exists():
                if not _take_over(claim, worker):
                    continue
                return job_id, True
        return job_id, False  # Also on a read-only disk, which the recording reports.


def _is_first_group(note: Path, rank: Rank, env: Mapping[str, str]) -> bool:
    group = _group_of(rank, env)
    with suppress(OSError):  # The recording reports a disk that refuses.
        with publishing(note, replaces=False) as draft:
            draft.write_text(group)
        return note.read_text() == group
    return True


def _torchrun_worker(env: Mapping[str, str]) -> str:
    """This node's agent, and the session in which it started this worker. Empty outside torchrun."""
    if "TORCHELASTIC_ERROR_FILE" not in env:
        return ""
    return f"{digest(env['TORCHELASTIC_ERROR_FILE'])} {os.getsid(0)}"


def _take_over(claim: Path, worker: str) -> bool:
    """Only the node that failed counts a restart. On the others, a new worker of the same agent shows it."""
    with suppress_and_log("cannot read an earlier attempt's claim"):
        earlier = claim.read_text()
        if earlier != worker and earlier.split()[:1] == worker.split()[:1]:
            claim.write_text(worker)
            return True
    return False


def _as_id(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)


def _process_start_time() -> float:
    import psutil

    # psutil derives this from the boot time, which is whole seconds.
    return min(psutil.Process().create_time() + 1, time.time())
