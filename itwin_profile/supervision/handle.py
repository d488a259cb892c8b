"""One sampler process, as the trainer sees it. No call here waits without limit."""

import socket
import struct
from multiprocessing.connection import Connection
from typing import Any

from itwin_profile.children import FreshProcess
from itwin_profile.messages import Assignment
from itwin_profile.sampler.process import main

_SOCKET_TIMEOUT = struct.pack("ll", 5, 0)


class SamplerHandle:
    """`send` and `receive` raise OSError or EOFError if the sampler is dead or frozen."""

    def __init__(self, assignment: Assignment) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, _SOCKET_TIMEOUT)
            self.process = FreshProcess("itwin-profile-sampler", main, (theirs.fileno(), assignment), [theirs.fileno()])
            self.process.start()
            self._connection = Connection(ours.detach())
        self.stop_flag_address: str | None = None
        self.unanswered_updates = 0
        self.driver_silent_s = 0.0
        self.has_last_update = False

    def send(self, message: object) -> None:
        self._connection.send(message)

    def receive(self, timeout_s: float) -> Any:
        return self._connection.recv() if self._connection.poll(timeout_s) else None

    def close(self, grace_s: float = 0.0) -> None:
        self.process.end(grace_s)
        self._connection.close()
