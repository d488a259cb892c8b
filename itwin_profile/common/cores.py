"""The cores that a rank really has."""

import os
from collections.abc import Mapping
from contextlib import suppress

from itwin_profile.common.cgroups import cpu_limit
from itwin_profile.common.ranks import Rank

_RANKS_PER_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def ranks_on_node(rank: Rank, env: Mapping[str, str] = os.environ) -> int:
    if not rank.multi_node:
        return rank.world_size
    return max(next((int(env[name]) for name in _RANKS_PER_NODE if env.get(name, "").isdecimal()), 1), 1)


def cores_of_rank(rank: Rank) -> float:
    """Ranks share the cores that they inherit, as from torchrun. Only Slurm and MPI bind each to its own."""
    own, ranks = os.sched_getaffinity(0), ranks_on_node(rank)
    is_bound = False
    with suppress(OSError):
        is_bound = len(own) * ranks <= len(os.sched_getaffinity(os.getppid()))
    cores = len(own) if is_bound else len(own) / ranks
    limit = cpu_limit()
    return max(min(cores, limit / ranks) if limit else cores, 1.0)
