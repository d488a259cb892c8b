"""Records what the job asked Slurm for on this node."""

import os
import re
import subprocess
import threading
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import Rank
from itwin_profile.sampler.event_log import EventLog

_SQUEUE_TIMEOUT_S = 10.0
_TIME_LIMIT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def record_allocation(rank: Rank, event_log: EventLog) -> None:
    """Only the first rank does, since nodes are alike and Slurm's controller is shared."""
    if "SLURM_JOB_ID" not in os.environ or rank.global_rank:
        return
    event_log.event("allocation", **(allocation := allocation_in(os.environ)))

    def add_times() -> None:
        with suppress_and_log("Slurm does not tell the job's time limit"):
            command = ["squeue", "--noheader", "--format=%l %S", f"--jobs={os.environ['SLURM_JOB_ID']}"]
            env = {**os.environ, "SLURM_TIME_FORMAT": "standard"}
            answer = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_TIMEOUT_S, env=env)
            event_log.event("allocation", **{**allocation, **times_in(answer.stdout)})

    if allocation["time_s"] is None:  # Slurm has put it into variables since 23.02.
        threading.Thread(target=add_times, name="itwin-profile-squeue", daemon=True).start()


def allocation_in(env: Mapping[str, str]) -> dict[str, Any]:
    def number(name: str) -> int | None:
        """The first of a list such as 4(x2),8."""
        found = re.match(r"\d{1,11}", env.get(f"SLURM_{name}", ""))
        return int(found[0]) or None if found else None

    cores, per_core_MiB = number("JOB_CPUS_PER_NODE") or number("CPUS_ON_NODE"), number("MEM_PER_CPU")
    start, end = number("JOB_START_TIME"), number("JOB_END_TIME")
    return {
        "memory_MiB": per_core_MiB * cores if per_core_MiB and cores else number("MEM_PER_NODE"),
        "is_memory_per_core": bool(per_core_MiB),
        "cores": cores,
        "tasks": number("NTASKS_PER_NODE") or max((number("NTASKS") or 1) // (number("JOB_NUM_NODES") or 1), 1),
        "gpus": len(env["SLURM_JOB_GPUS"].split(",")) if env.get("SLURM_JOB_GPUS") else number("GPUS_ON_NODE"),
        "time_s": end - start if start and end and end > start else None,
        "started_at": start,
    }


def times_in(squeue_line: str) -> dict[str, Any]:
    limit, start = squeue_line.split()[:2]
    found = _TIME_LIMIT.fullmatch(limit)
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups()) if found else (0, 0, 0, 0)
    time_s = ((24 * days + hours) * 60 + minutes) * 60 + seconds
    return {"time_s": time_s or None, "started_at": datetime.fromisoformat(start).timestamp()}
