"""torchrun for a job on one machine. torch's rendezvous store would listen on every interface, with no password."""

import os
import socket
import sys
from typing import Any


def main() -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # The working directory, whose files must not take the place of torch's imports.
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    make_store = vars(static_tcp_rendezvous)["TCPStore"]

    def store_on_loopback(host: str, port: int, world_size: int, is_master: bool, *args: Any, **kwargs: Any) -> Any:
        if is_master:
            kwargs["master_listen_fd"] = socket.create_server((host, port)).detach()
        return make_store(host, port, world_size, is_master, *args, **kwargs)

    vars(static_tcp_rendezvous)["TCPStore"] = store_on_loopback
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # The ranks listen for each other too.
        os.environ.setdefault(variable, "lo")
    run.main()


if __name__ == "__main__":
    main()
