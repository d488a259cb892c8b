"""A process's place in its job, from its launcher's environment."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class JobIdentity:
    """What tells one job from another."""

    job_id: str
    # Set where an unrelated launch could derive the same id: a job run that ended before then is not ours.
    launched_at: float | None = None
    cluster: str | None = None  # Two Slurm clusters give out the same ids.


@dataclass(frozen=True)
class Rank:
    """A process's place among those of its job."""

    global_rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    multi_node: bool = False

    @property
    def strategy(self) -> str:
        """What to call the strategy of a caller that names none."""
        return "non-distributed" if self.world_size == 1 else "distributed"


def discover_rank(env: Mapping[str, str] = os.environ) -> Rank:
    """The innermost launcher wins: the workers of `srun torchrun` all inherit one SLURM_PROCID."""

    def number(*names: str) -> int | None:
        return next((int(env[name]) for name in names if env.get(name, "").strip().isdecimal()), None)

    def build(rank: int, local_rank: int | None, size: int | None, per_node: int | None) -> Rank:
        size = max(size or 1, rank + 1)
        local_rank = rank if local_rank is None else local_rank
        nodes = number("GROUP_WORLD_SIZE", "HOROVOD_CROSS_SIZE", "CROSS_SIZE", "SLURM_STEP_NUM_NODES", "SLURM_NNODES")
        spread = per_node < size if per_node else (nodes or 1) > 1 or bool(number("NODE_RANK", "GROUP_RANK"))
        return Rank(rank, local_rank, size, size > 1 and spread)

    if (rank := number("HOROVOD_RANK")) is not None:
        return build(rank, number("HOROVOD_LOCAL_RANK"), number("HOROVOD_SIZE"), number("HOROVOD_LOCAL_SIZE"))

    size, per_node = number("WORLD_SIZE"), number("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
    if (rank := number("RANK")) is not None:  # torchrun, DeepSpeed, Ray Train
        return build(rank, number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"), size, per_node)

    if size and (local_rank := number("LOCAL_RANK")) is not None:  # Lightning's launcher sets no global rank.
        if (rank := _process_group_rank()) is None:
            per_node = per_node or size // (number("SLURM_NNODES") or (number("NODE_RANK") or 0) + 1)
            rank = (number("NODE_RANK", "GROUP_RANK") or 0) * per_node + local_rank
        return build(rank, local_rank, size, per_node)

    if (rank := number("OMPI_COMM_WORLD_RANK")) is not None:
        local_rank, size = number("OMPI_COMM_WORLD_LOCAL_RANK"), number("OMPI_COMM_WORLD_SIZE")
        return build(rank, local_rank, size, number("OMPI_COMM_WORLD_LOCAL_SIZE"))

    if (rank := _process_group_rank()) is not None and "SLURM_STEP_ID" not in env:  # torch.multiprocessing.spawn
        size = sys.modules["torch.distributed"].get_world_size()
        return build(rank, number("LOCAL_RANK", "SLURM_LOCALID") or None, size, per_node)

    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if (rank := number("SLURM_PROCID")) is not None and not is_batch_script:
        return build(rank, number("SLURM_LOCALID"), number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), None)
    return Rank()


def _process_group_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return None
