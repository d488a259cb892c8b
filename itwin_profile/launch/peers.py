"""Lets the nodes of a launch hear of each other's failure, through the store that torchrun keeps on node 0.

torchrun alone does not pass a failure on: the other nodes would wait in a collective until it timed out.
"""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from itwin_profile.errors import import_extra
from itwin_profile.launch.mailbox import Failure
from itwin_profile.launch.nodes import Node

_FAILURE_KEY = "itwin_profile/failure"
_NODE_0_DONE_KEY = "itwin_profile/node_0_done"
_STORE_TIMEOUT = timedelta(seconds=10)
_LOG_LEVEL_VARIABLE = "TORCH_CPP_LOG_LEVEL"


class Peers:
    """The other nodes of a launch. Use it only once this node's ranks have started, by when the store is up."""

    def __init__(self, node: Node) -> None:
        self._node, self._store_class = node, _quiet_store_class()
        self._store: Any = None
        self._is_lost = self._is_node_0_done = False

    def exchange(self, own_failure: Failure | None, has_succeeded: bool) -> Failure | None:
        """Tell how this node's ranks are doing. Returns the first failure that any node has told."""
        leads = self._node.node_rank == 0
        needs_node_0 = not (leads or has_succeeded or self._is_node_0_done)
        attempts = 2 if needs_node_0 else 1  # One dropped connection must not end a healthy job.
        if told := self._propose(_FAILURE_KEY, json.dumps(asdict(own_failure)) if own_failure else "", attempts):
            return Failure(**json.loads(told))
        if self._propose(_NODE_0_DONE_KEY, "yes" if leads and has_succeeded else "", attempts):
            self._is_node_0_done = True
        if self._is_lost and needs_node_0:
            return own_failure or Failure(0, 1, "its torchrun is gone; see its output", time.time())
        return None

    def _propose(self, key: str, text: str, attempts: int) -> bytes:
        """The key's value, which is `text` if it had none."""
        for _ in range(0 if self._is_lost else attempts):
            with suppress(RuntimeError, OSError):
                if self._store is None:
                    address = (self._node.master_addr, self._node.master_port)
                    self._store = self._store_class(*address, timeout=_STORE_TIMEOUT)
                return bytes(self._store.compare_set(key, "", text))
            self._store = None
        self._is_lost = True
        return b""


def _quiet_store_class() -> Any:
    """The store closes at the end of every job, at which torch would print a C++ stack as a warning."""
    is_ours = _LOG_LEVEL_VARIABLE not in os.environ
    os.environ.setdefault(_LOG_LEVEL_VARIABLE, "FATAL")  # Read once, on import.
    try:
        return import_extra("torch.distributed", "torch").TCPStore
    finally:
        if is_ours:
            del os.environ[_LOG_LEVEL_VARIABLE]
