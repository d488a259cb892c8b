"""The Manager flag that stops the sampler. Its server is a thread of the sampler, so it needs no process."""

import os
import sys
import threading
from multiprocessing.managers import BaseManager, Value, ValueProxy  # type: ignore[attr-defined]
from typing import Any, Protocol


class StopFlag(Protocol):
    value: Any


class _FlagManager(BaseManager):
    pass


def serve_stop_flag() -> tuple[StopFlag, str]:
    """In the sampler: the flag, and the address at which the trainer can set it."""
    flag = Value("b", False)
    _FlagManager.register("stop_flag", lambda: flag, ValueProxy)
    # An abstract socket needs no disk, and leaves no file behind a killed process.
    address = f"\0itwin-profile-{os.urandom(8).hex()}" if sys.platform == "linux" else None
    server = _FlagManager(address).get_server()
    threading.Thread(target=server.serve_forever, name="itwin-profile-manager", daemon=True).start()
    return flag, address or str(server.address)


def set_stop_flag(address: str) -> None:
    """In the trainer. The proxy is not kept: each forked DataLoader worker would call the sampler about it."""
    _FlagManager.register("stop_flag", proxytype=ValueProxy)
    manager = _FlagManager(address)
    manager.connect()
    manager.stop_flag().value = True  # type: ignore[attr-defined]
