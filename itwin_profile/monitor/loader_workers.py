"""Samples the stacks of DataLoader workers, which is where a slow `Dataset` spends its time."""

import _socket
import functools
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import Any, NamedTuple

from itwin_profile.common.descriptors import unix_socket
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.threads import Thread, sleep, stack_of, thread_id
from itwin_profile.hooks.library_calls import LOADER_WORKER, wrap
from itwin_profile.hooks.switch_interval import on_time
from itwin_profile.monitor.frames import Frame, users_frame
from itwin_profile.monitor.phases import current_tracker

_SAMPLED_WORKERS = 2  # They all do the same. The others only tell where they are, in case one hangs.
_OTHERS_PERIOD_S = 2.0
_RECENT_S = 4.0
_MIN_PERIOD_S = 0.03
_MAX_PERIOD_S = 0.5
_SEND_PERIOD_S = 0.25
_MAX_LINES = 100
_FETCH = "torch.utils.data._utils.fetch:fetch"
_MAX_MESSAGES = 200  # in one update, so that a flood cannot hold up the supervisor


class WorkerAddress(NamedTuple):
    """Where workers send their samples. Any user of the machine can send there, so a message begins with a secret."""

    name: str
    secret: bytes


class WorkerSamples:
    """The trainer's end: the seconds that workers have spent fetching at each line, and those lines' texts."""

    def __init__(self) -> None:
        self.address: WorkerAddress | None = None
        self.seconds: dict[str, float] = {}
        self._heard_at: dict[str, float] = {}
        self._socket: _socket.socket | None = None

    def open(self) -> None:
        with suppress_and_log("cannot listen for DataLoader workers"):
            address = WorkerAddress(f"\0itwin-profile-workers-{os.urandom(8).hex()}", os.urandom(16))
            self._socket = unix_socket(_socket.SOCK_DGRAM)
            self._socket.setblocking(False)
            self._socket.bind(address.name)
            self.address = address

    def receive(self) -> dict[str, str]:
        """Take in what has come, and return the text of each line that is new."""
        sources = {}
        for location, source, seconds in self._received_lines():
            if location not in self.seconds and len(self.seconds) < _MAX_LINES:
                self.seconds[location], sources[location] = 0.0, source
            if location in self.seconds:
                self.seconds[location] += seconds
                self._heard_at[location] = time.monotonic()
        return sources

    def recent_lines(self) -> list[str]:
        return [location for location, at in self._heard_at.items() if time.monotonic() - at < _RECENT_S]

    def close(self) -> None:
        with suppress(OSError):  # The program has closed it.
            if self._socket is not None:
                self._socket.close()

    def _received_lines(self) -> Iterator[tuple[str, str, float]]:
        if self._socket is None or self.address is None:
            return
        with suppress(OSError, ValueError):  # Nothing more has come, or a message was cut short.
            for _ in range(_MAX_MESSAGES):
                message = self._socket.recv(1 << 16)
                if message.startswith(self.address.secret):
                    yield from json.loads(message.removeprefix(self.address.secret))


def follow_workers() -> None:
    """A loader looks its workers' function up as it starts them, by fork or by spawn."""
    wrap(LOADER_WORKER, lambda loop: _WorkerLoop(loop, None))


class _WorkerLoop:
    """torch's loop, beside a thread that samples it."""

    def __init__(self, loop: Any, address: WorkerAddress | None) -> None:
        self._loop, self._address = loop, address
        if loop is not None:
            os.register_at_fork(before=self._note_address)

    def __reduce__(self) -> tuple[Any, ...]:
        self._note_address()
        return _WorkerLoop, (None, self._address)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._address is not None:
            with suppress_and_log("cannot sample a DataLoader's worker"):
                Thread(functools.partial(_sample, thread_id(), self._address))
        (self._loop or import_module("torch.utils.data._utils.worker")._worker_loop)(*args, **kwargs)

    def _note_address(self) -> None:
        self._address = tracker.worker_address if (tracker := current_tracker()) else None


def _sample(thread: int, address: WorkerAddress) -> None:
    began_at = sampled_at = sent_at = time.monotonic()
    seconds: Counter[tuple[str, str]] = Counter()
    scatter = random.Random()  # Not the global one, which torch has seeded for the user.
    with closing(unix_socket(_socket.SOCK_DGRAM)) as sender:
        sender.setblocking(False)
        while True:
            is_sampled = getattr(sys.modules["torch.utils.data"].get_worker_info(), "id", 0) < _SAMPLED_WORKERS
            pause_s = scatter.uniform(0, 2) * min(max((sampled_at - began_at) / 400, _MIN_PERIOD_S), _MAX_PERIOD_S)
            pause_s = pause_s if is_sampled else _OTHERS_PERIOD_S
            due = time.monotonic() + pause_s
            sleep(pause_s)
            with on_time(due):
                frame, now = _fetching_frame(thread), time.monotonic()
            if frame:
                seconds[frame.location, frame.source] += is_sampled * (now - sampled_at)  # type: ignore[assignment]
            sampled_at = now
            if seconds and now - sent_at >= _SEND_PERIOD_S:
                message = json.dumps([[*line, line_s] for line, line_s in seconds.items()])
                try:
                    sender.sendto(address.secret + message.encode(), address.name)
                except BlockingIOError:
                    continue
                sent_at, seconds = now, Counter()


def _fetching_frame(thread: int) -> Frame | None:
    """The user's innermost line, while the worker makes a batch."""
    frames = [Frame.of(frame) for frame in stack_of(thread, 100)]
    depth = next((depth for depth, frame in enumerate(frames) if frame.name == _FETCH), None)
    return None if depth is None else users_frame(frames[: depth + 1])
