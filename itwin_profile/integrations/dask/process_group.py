"""Does for a rank what torchrun and the end of a process would: a worker lives on, and must be left clean."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from itwin_profile.backends.visibility import visibility
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.processes import update_environment
from itwin_profile.errors import import_extra
from itwin_profile.integrations.dask.placement import WorkerFacts

_DESTROY_TIMEOUT_S = 10.0


class Rendezvous:
    """The store at which ranks meet, on the first worker.

    It is not left to rank 0, because closing it is the one way to free ranks that wait for a peer
    which failed before it got there.
    """

    def __init__(self, host: str, is_first_worker: bool) -> None:
        torch = import_extra("torch", "dask")
        self._store: Any = None
        port = None
        if is_first_worker:
            # Left to itself, torch would listen on every interface.
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
            port = listener.getsockname()[1]
            self._store = torch.distributed.TCPStore(
                host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        visible = next(iter(visibility().values()), None)
        self.facts = WorkerFacts(host, visible, torch.cuda.device_count(), port)

    def close(self) -> None:
        self._store = None


@contextmanager
def rank_environment(variables: Mapping[str, str], host: str) -> Iterator[None]:
    """Set a rank's variables, and afterwards undo them and the traces that torch and Lightning leave."""
    values = dict(variables)
    # Gloo would go by the host name, which on many machines resolves to an address that no peer can reach.
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_with(host)):
        values["GLOO_SOCKET_IFNAME"] = interface
    before = {name: os.environ.get(name) for name in (*values, "PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    excepthook = sys.excepthook
    os.environ.update(values)
    try:
        yield
    finally:
        sys.excepthook = excepthook
        update_environment(before)


def _interface_with(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(address.address == host for address in addresses)), None)


def abort_collectives() -> None:
    """NCCL waits for a dead peer until it is told not to. Gloo notices by itself."""
    distributed = sys.modules["torch.distributed"]
    with suppress_and_log("cannot abort the collectives"):  # No group, or a release of torch before 2.6.
        if "nccl" in distributed.get_backend():
            threading.Thread(target=distributed.distributed_c10d._abort_process_group, daemon=True).start()


def leave_process_group() -> bool:
    """Close the rank's connections, which frees peers that wait on it. False if that hangs."""
    thread = threading.Thread(target=_destroy, name="itwin-profile-cleanup", daemon=True)
    thread.start()
    thread.join(_DESTROY_TIMEOUT_S)
    return not thread.is_alive()


def _destroy() -> None:
    torch = sys.modules["torch"]
    with suppress_and_log("cannot destroy the process group"):
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    with suppress(AttributeError):
        # Groups meet under their number, and one that failed to form has used up a number on some ranks only.
        torch.distributed.distributed_c10d._world.group_count = 0
    gc.collect()  # The sockets close with the last reference, and a Trainer is full of cycles.
    with suppress_and_log("cannot free the GPU's memory"):
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
