"""Gives each worker its local rank, its GPU and the place where the ranks meet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from itwin_profile.backends.selection import default_ordinal
from itwin_profile.common.ranks import Rank
from itwin_profile.errors import ProfileError


@dataclass(frozen=True)
class WorkerFacts:
    """What only the worker knows."""

    host: str
    visible_gpus: str | None  # CUDA_VISIBLE_DEVICES, or ROCm's equivalent
    gpu_count: int  # as torch sees them
    store_port: int | None = None  # on the first worker alone


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in its job. `func` receives it as `meta`."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node_rank: int
    master_addr: str
    master_port: int
    device: str  # "cuda:<index>", or "cpu"
    backend: str  # for torch.distributed; the same on all ranks


@dataclass(frozen=True)
class RankAssignment:
    """A worker's rank and GPU."""

    info: RankInfo
    gpu_turn: int  # how many earlier workers of this node were shown the same list of GPUs

    def torchrun_variables(self) -> dict[str, str]:
        info = self.info
        values = {
            "RANK": info.rank,
            "LOCAL_RANK": info.local_rank,
            "WORLD_SIZE": info.world_size,
            "LOCAL_WORLD_SIZE": info.local_world_size,
            "GROUP_RANK": info.node_rank,
            "MASTER_ADDR": info.master_addr,
            "MASTER_PORT": info.master_port,
            "TORCHELASTIC_USE_AGENT_STORE": True,  # The store at that address exists already.
            "TORCHELASTIC_RESTART_COUNT": 0,
        }
        return {name: str(value) for name, value in values.items()}

    def measured_rank(self) -> Rank:
        """The sampler picks among the visible GPUs by local rank, so it is told the turn in its place."""
        info = self.info
        return Rank(info.rank, self.gpu_turn, info.world_size, multi_node=info.local_world_size < info.world_size)


def assign_ranks(workers: Sequence[WorkerFacts]) -> list[RankAssignment]:
    """`workers` are in rank order.

    A worker with a list of GPUs of its own uses the first, as dask-cuda intends when it rotates the
    list. Workers of one node that see the same list take its GPUs in turn.
    """
    hosts = [worker.host for worker in workers]
    views = [(worker.host, worker.visible_gpus) for worker in workers]
    turns = [views[:rank].count(view) for rank, view in enumerate(views)]
    gpus = [_gpu_name(worker, turn) for worker, turn in zip(workers, turns, strict=True)]
    # NCCL refuses two ranks on one GPU, and cannot include a CPU.
    backend = "nccl" if None not in gpus and len(set(gpus)) == len(gpus) else "gloo"
    per_host, port = Counter(hosts), workers[0].store_port
    assert port is not None
    return [
        RankAssignment(
            RankInfo(
                rank=rank,
                local_rank=hosts[:rank].count(worker.host),
                world_size=len(workers),
                local_world_size=per_host[worker.host],
                node_rank=list(per_host).index(worker.host),
                master_addr=hosts[0],
                master_port=port,
                device=f"cuda:{default_ordinal(turn, worker.gpu_count)}" if worker.gpu_count else "cpu",
                backend=backend,
            ),
            turn,
        )
        for rank, (worker, turn) in enumerate(zip(workers, turns, strict=True))
    ]


def _gpu_name(worker: WorkerFacts, turn: int) -> tuple[str, str] | None:
    if not worker.gpu_count:
        return None
    index = default_ordinal(turn, worker.gpu_count)
    return worker.host, worker.visible_gpus.split(",")[index].strip() if worker.visible_gpus else str(index)


# A process runs one rank at a time: the environment and torch's process group belong to all its threads.
_running: RankInfo | None = None


def set_running_rank(info: RankInfo | None) -> None:
    global _running
    _running = info


def running_rank() -> RankInfo | None:
    return _running


def require_running_rank(needed_by: str) -> RankInfo:
    if _running is None:
        raise ProfileError(f"{needed_by} works only inside a function that run_dask_clustered runs")
    return _running
