"""The sampler's end of its connection to the trainer."""

import os
import queue
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from itwin_profile.children import is_readable
from itwin_profile.messages import Assignment, Notice
from itwin_profile.notices import say

_MOST_UNSENT = 100_000
_UNHEARD_AFTER_S = 5.0


class TrainerLink:
    """Sending never blocks, for a trainer that holds its interpreter lock reads nothing."""

    def __init__(self, descriptor: int, assignment: Assignment, stop_flag_address: str) -> None:
        os.set_inheritable(descriptor, False)
        self.assignment, self.stop_flag_address = assignment, stop_flag_address
        self._connection = Connection(descriptor)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._is_closed = False
        self._heard_at = time.monotonic()
        self._sender = threading.Thread(target=self._send_all, name="itwin-profile-link", daemon=True)
        self._sender.start()

    @property
    def is_trainer_gone(self) -> bool:
        # The connection alone cannot tell: forked DataLoader workers keep the trainer's end open.
        return self._is_closed or os.getppid() != self.assignment.trainer_pid

    def receive(self, timeout_s: float) -> Any:
        """The next message, or None."""
        try:
            if is_readable(self._connection, timeout_s):
                self._heard_at = time.monotonic()
                return self._connection.recv()
        except (EOFError, OSError):
            self._is_closed = True
        return None

    def send(self, message: object) -> None:
        if self._outbox.qsize() < _MOST_UNSENT:
            self._outbox.put(message)

    def notify(self, text: str) -> None:
        """Through the trainer where possible, whose stderr may be a notebook's."""
        if self.is_trainer_gone or time.monotonic() - self._heard_at > _UNHEARD_AFTER_S:
            say(text)
        else:
            self.send(Notice(text))

    def close(self) -> None:
        self._outbox.put(None)
        self._sender.join(1.0)

    def _send_all(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
