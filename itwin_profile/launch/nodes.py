"""Which nodes to start here, and how they meet: from arguments, else from Slurm."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from itwin_profile.backends.visibility import visibility
from itwin_profile.common.log import suppress_and_log
from itwin_profile.errors import ConfigError
from itwin_profile.settings import Settings

LOOPBACK = "127.0.0.1"
_TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Node:
    """One node's place in a launch."""

    node_rank: int
    num_nodes: int
    nproc_per_node: int
    master_addr: str
    master_port: int


def plan_nodes(
    num_nodes: int | None,
    node_rank: int | None,
    nproc_per_node: int,
    master_addr: str | None,
    master_port: int | None,
    env: Mapping[str, str] = os.environ,
) -> list[Node]:
    """This machine's node; or all of them, where nothing says which this is."""

    def number(*names: str) -> int | None:
        return next((int(env[name]) for name in names if env.get(name, "").isdecimal()), None)

    slurm_nodes = number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    num_nodes = (slurm_nodes or 1) if num_nodes is None else num_nodes
    _check_range("num_nodes", num_nodes, 1)
    _check_range("nproc_per_node", nproc_per_node, 1)
    if master_port is not None:
        _check_range("master_port", master_port, 1, 65535)
    if node_rank is None and num_nodes > 1 and slurm_nodes != 1:
        node_rank = number("SLURM_NODEID")
        if node_rank is not None and env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env:
            raise ConfigError("a batch script runs on one node only: start this with `srun --ntasks-per-node=1`")
    if node_rank is not None:
        _check_range("node_rank", node_rank, 0, num_nodes - 1)
    if node_rank is None or num_nodes == 1:
        if num_nodes > 1 and master_addr not in (None, LOOPBACK, "localhost"):
            raise ConfigError(f"give node_rank to say which of the {num_nodes} nodes this is")
        port = master_port or free_port()
        return [Node(rank, num_nodes, nproc_per_node, LOOPBACK, port) for rank in range(num_nodes)]

    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    if not (address := master_addr or env.get("MASTER_ADDR") or (hosts and first_host(hosts))):
        raise ConfigError(f"a job on {num_nodes} nodes needs master_addr, the address of node 0")
    # Two jobs or steps may share a node, so each has its own port. With a step for each node, they must agree.
    job, step = number("SLURM_JOB_ID"), (number("SLURM_STEP_ID") or 0) if slurm_nodes == num_nodes else 0
    port = (
        master_port or number("MASTER_PORT") or (_TORCHRUN_PORT if job is None else 15000 + (job + 397 * step) % 10000)
    )
    return [Node(node_rank, num_nodes, nproc_per_node, address, port)]


def first_host(node_list: str) -> str:
    """Of one of Slurm's lists, such as `gpu[03-04,07],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def visible_gpus(settings: Settings, env: Mapping[str, str]) -> tuple[str, list[str]]:
    """The variable that chooses GPUs, and its entry for each that `env` leaves visible."""
    for variable, value in visibility(env).items():
        return variable, [entry for entry in map(str.strip, value.split(",")) if entry not in ("", "-1")]
    from itwin_profile.backends.registry import open_backend

    count = 0
    with suppress_and_log("no driver answers, so the nodes get no GPUs"):
        backend = open_backend(settings)
        count = 0 if backend.simulated else len(backend.visible_devices())
        backend.close()
    return "CUDA_VISIBLE_DEVICES", [str(index) for index in range(count)]


def _check_range(name: str, value: object, lowest: int, highest: int | None = None) -> None:
    if type(value) is not int or value < lowest or (highest is not None and value > highest):
        bounds = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ConfigError(f"{name} must be a whole number {bounds}, not {value!r}")
