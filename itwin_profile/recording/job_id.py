"""How the ranks of a job agree on its id, with no collective and no shared disk."""

import os
import re
import sys
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.recording.layout import new_id, rank_folder
from itwin_profile.settings import Settings

_STORE_TIMEOUT = timedelta(seconds=2)
_calls_in_this_process: Counter[str] = Counter()


def identify_job(
    settings: Settings, rank: Rank, job_run_id: str | None = None, env: Mapping[str, str] = os.environ
) -> JobIdentity:
    """The setting, else the job run's id, else an id derived from the launcher."""
    if given := settings.job_id or job_run_id:
        return JobIdentity(re.sub(r"[^\w.-]", "_", given))
    launch = _slurm_launch(env) or _other_launch(rank, env)
    if launch is None:
        return JobIdentity(new_id())
    attempt = f"{env.get('SLURM_RESTART_COUNT') or 0}.{env.get('TORCHELASTIC_RESTART_COUNT') or 0}"
    job_id = _claim(launch, Path(settings.savedir), rank, attempt)
    return JobIdentity(job_id, _process_start_time() if attempt == "0.0" else None, env.get("SLURM_CLUSTER_NAME"))


def _slurm_launch(env: Mapping[str, str]) -> str | None:
    if "SLURM_JOB_ID" not in env:
        return None
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:
        job = f"{env.get('SLURM_ARRAY_JOB_ID', job)}_{env['SLURM_ARRAY_TASK_ID']}"
    return f"slurm-{job}.{env.get('SLURM_STEP_ID', 'batch')}"


def _other_launch(rank: Rank, env: Mapping[str, str]) -> str | None:
    if rank.world_size == 1:
        return None
    if "TORCHELASTIC_ERROR_FILE" in env and not rank.multi_node:
        # <folder made for this launch>/attempt_<n>/<local rank>/error.json
        marks = [env["TORCHELASTIC_ERROR_FILE"].rsplit("/attempt_", 1)[0], env.get("TORCHELASTIC_RUN_ID", "")]
        return f"torchrun-{_digest(marks)}"
    with suppress_and_log("cannot ask the rendezvous store for a job id; deriving one from its address"):
        if shared := _id_from_rendezvous_store(env):
            return shared
    names = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]
    names += ["HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT", "RAY_JOB_ID"]
    return f"launch-{_digest([str(rank.world_size), *(env.get(name, '') for name in names)])}"


def _id_from_rendezvous_store(env: Mapping[str, str]) -> str | None:
    """Each rank proposes an id to torch's key-value store, and the first stands. None waits for another."""
    distributed = sys.modules.get("torch.distributed")
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = import_module("torch.distributed").TCPStore(
            env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=_STORE_TIMEOUT
        )
    elif distributed is not None and distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
    else:
        return None
    return bytes(store.compare_set("itwin_profile/job_id", "", new_id())).decode()


def _claim(launch: str, savedir: Path, rank: Rank, attempt: str) -> str:
    """Number the jobs of one launch: `launch`, `launch-2`... A requeued attempt counts from 1 again."""
    while True:
        _calls_in_this_process[launch] += 1
        number = _calls_in_this_process[launch]
        job_id = launch if number == 1 else f"{launch}-{number}"
        folder = rank_folder(savedir / job_id, rank.global_rank)
        claim = folder / f"attempt-{attempt}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            claim.touch(exist_ok=False)
        except OSError as error:
            if isinstance(error, FileExistsError) and claim.exists():
                continue
        return job_id  # Also on a read-only disk, which the recording reports.


def _digest(parts: list[str]) -> str:
    data = "\0".join(parts).encode(errors="replace")
    return f"{zlib.crc32(data):08x}{zlib.adler32(data) & 0xFFFF:04x}"


def _process_start_time() -> float:
    import psutil

    # psutil derives this from the boot time, which is whole seconds.
    return min(psutil.Process().create_time() + 1, time.time())
