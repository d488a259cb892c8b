"""A process's place in its job, from its launcher's environment and its process group."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

_PALS_LOCAL_RANK = ("PMI_LOCAL_RANK", "PALS_LOCAL_RANKID")  # Cray's launcher under PBS sets either or both.


@dataclass(frozen=True)
class JobIdentity:
    """What tells one job from another."""

    job_id: str
    # Set where an unrelated launch could derive the same id: a job run that ended before then is not ours.
    launched_at: float | None = None
    cluster: str | None = None  # Two Slurm clusters give out the same ids.
    name: str | None = None  # for the job run, in place of the id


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

    def spawned(self, index: int, count: int) -> "Rank":
        """The likely place of one of the `count` ranks that this process starts, as each of its peers does."""
        return Rank(self.global_rank * count + index, index, self.world_size * count, self.multi_node)


def discover_rank(env: Mapping[str, str] = os.environ) -> Rank:
    """The innermost launcher wins: the workers of `srun torchrun` all inherit one SLURM_PROCID."""
    if (group := process_group()) is not None:
        return rank_in_group(*group, env)
    rank, spawn = launcher_rank(env), _spawn()
    return rank if spawn is None or _has_set_own_rank(env) else rank.spawned(*spawn)


def rank_in_group(global_rank: int, world_size: int, env: Mapping[str, str] = os.environ) -> Rank:
    """The place of a process whose process group is known. Variables that say otherwise are an outer launcher's."""
    outer, spawn = launcher_rank(env), _spawn()
    if (outer.global_rank, outer.world_size) == (global_rank, world_size) and not spawn:
        return outer
    if world_size == 1:  # A group of its own says nothing of the others, as in a job array of tasks.
        return outer
    if spawn:
        return Rank(global_rank, spawn[0], world_size, outer.multi_node)
    local_rank = _number(env, "LOCAL_RANK", *_PALS_LOCAL_RANK)
    return replace(
        outer,
        global_rank=global_rank,
        local_rank=global_rank if local_rank is None else local_rank,
        world_size=world_size,
    )


def launcher_rank(env: Mapping[str, str] = os.environ) -> Rank:
    """What the variables alone say."""

    def number(*names: str) -> int | None:
        return _number(env, *names)

    def build(rank: int, local_rank: int | None, size: int | None, per_node: int | None) -> Rank:
        size = max(size or 1, rank + 1)
        local_rank = rank if local_rank is None else local_rank
        nodes = number("GROUP_WORLD_SIZE", "HOROVOD_CROSS_SIZE", "CROSS_SIZE", "SLURM_STEP_NUM_NODES", "SLURM_NNODES")
        spread = per_node < size if per_node else (nodes or 1) > 1 or bool(number("NODE_RANK", "GROUP_RANK"))
        return Rank(rank, local_rank, size, size > 1 and spread)

    if (rank := number("HOROVOD_RANK")) is not None:
        return build(rank, number("HOROVOD_LOCAL_RANK"), number("HOROVOD_SIZE"), number("HOROVOD_LOCAL_SIZE"))

    size, per_node = number("WORLD_SIZE"), number("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
    if (rank := number("RANK")) is not None:  # torchrun, DeepSpeed, Ray Train, a pod
        local_rank = number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", *_PALS_LOCAL_RANK, "SLURM_LOCALID")
        return build(rank, local_rank, size, per_node)

    if size and (local_rank := number("LOCAL_RANK")) is not None:  # Lightning's launcher sets no global rank.
        per_node = per_node or size // (number("SLURM_NNODES") or (number("NODE_RANK") or 0) + 1)
        return build((number("NODE_RANK", "GROUP_RANK") or 0) * per_node + local_rank, local_rank, size, per_node)

    if (rank := number("OMPI_COMM_WORLD_RANK")) is not None:
        local_rank, size = number("OMPI_COMM_WORLD_LOCAL_RANK"), number("OMPI_COMM_WORLD_SIZE")
        return build(rank, local_rank, size, number("OMPI_COMM_WORLD_LOCAL_SIZE"))

    if (rank := number("PMI_RANK")) is not None:  # MPICH, Intel MPI, Cray's PALS, `srun --mpi=pmi2`
        local_rank = number("MPI_LOCALRANKID", *_PALS_LOCAL_RANK, "SLURM_LOCALID")
        per_node = number("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE")
        return build(rank, local_rank, number("PMI_SIZE"), per_node)

    if (rank := number("SLURM_PROCID")) is not None and not (rank == 0 and _is_slurm_shell(env)):
        return build(rank, number("SLURM_LOCALID"), number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), None)
    return Rank()


def is_spawned() -> bool:
    """Whether `torch.multiprocessing.spawn` has started this process."""
    process = sys.modules["multiprocessing"].current_process() if "multiprocessing" in sys.modules else None
    return getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn"


def is_ray_worker() -> bool:
    return "".join(sys.argv[:1]).endswith("/ray/_private/workers/default_worker.py")


def process_group() -> tuple[int, int] | None:
    """This process's rank in torch's default group, and that group's size."""
    distributed = sys.modules.get("torch.distributed")
    if getattr(distributed, "is_initialized", bool)() and distributed is not None:
        return int(distributed.get_rank()), int(distributed.get_world_size())
    return None


def _is_slurm_shell(env: Mapping[str, str]) -> bool:
    """A batch script and an interactive shell have SLURM_PROCID and SLURM_NTASKS too, but are one process."""
    step = _number(env, "SLURM_STEP_ID")
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and step is None
    if is_batch_script or (step or 0) > 2**31:  # salloc's step has one of the highest numbers.
        return True
    # Under `srun --pty bash`, the other tasks' shells have no input and end at once. Under `--pty python`, all run.
    with suppress(OSError):
        task = Path(f"/proc/{env.get('SLURM_TASK_PID')}/cmdline").read_bytes() if "SLURM_PTY_PORT" in env else b""
        return bool(re.fullmatch(rb"[^\0]*sh\0(-[^c\0]+\0|--\w+\0)*", task))
    return True


def _spawn() -> tuple[int, int] | None:
    """In a process of `torch.multiprocessing.spawn`: its index, and how many there are at least."""
    if not is_spawned():
        return None
    function, index = sys.modules["multiprocessing"].current_process()._args[:2]
    return index, max(getattr(function, "process_count", 0) or _count_siblings(), index + 1)


def _has_set_own_rank(env: Mapping[str, str]) -> bool:
    import psutil

    inherited = psutil.Process().environ()
    return any(env.get(name) != inherited.get(name) for name in ("RANK", "LOCAL_RANK"))


def _count_siblings() -> int:
    import psutil

    own = psutil.Process()
    start, count = own.cmdline()[-1:], 0  # "--multiprocessing-fork", or after a fork the parent's own last word
    for sibling in psutil.Process(own.ppid()).children():
        with suppress(psutil.Error):
            count += sibling.cmdline()[-1:] == start and abs(sibling.create_time() - own.create_time()) < 60
    return count


def _number(env: Mapping[str, str], *names: str) -> int | None:
    return next((int(env[name]) for name in names if env.get(name, "").strip().isdecimal()), None)
