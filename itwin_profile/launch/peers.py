"""Lets the nodes of a launch hear of each other's failure, through the store that torchrun keeps on node 0.

torchrun alone does not pass a failure on: the other nodes would wait in a collective until it timed out.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from itwin_profile.errors import import_extra
from itwin_profile.launch.mailbox import Failure
from itwin_profile.launch.nodes import Node

_KEY = "itwin_profile/failure"
_STORE_TIMEOUT = timedelta(seconds=10)
_GRACE_S = 10.0  # After a success too, node 0's torchrun may end a moment before ours.


class Peers:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._store_class = import_extra("torch.distributed", "torch").TCPStore
        self._store: Any = None
        self._lost_at: float | None = None

    def tell(self, failure: Failure) -> None:
        """The first to be told stands."""
        self._exchange(json.dumps(asdict(failure)))

    def failure(self) -> Failure | None:
        """Ask only once this node's ranks have started, by when the store is up."""
        if text := self._exchange(""):
            return Failure(**json.loads(text))
        if self._lost_at is not None and self._node.node_rank > 0 and time.monotonic() > self._lost_at + _GRACE_S:
            return Failure(0, 1, "its torchrun is gone; see its output", time.time())
        return None

    def _exchange(self, text: str) -> bytes:
        if self._lost_at is None:
            with suppress(RuntimeError, OSError):
                if self._store is None:
                    self._store = self._store_class(
                        self._node.master_addr, self._node.master_port, timeout=_STORE_TIMEOUT
                    )
                return bytes(self._store.compare_set(_KEY, "", text))
            self._lost_at = time.monotonic()
        return b""
