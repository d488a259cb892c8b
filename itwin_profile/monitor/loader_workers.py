"""Samples the stacks of DataLoader workers, which is where a slow `Dataset` spends its time."""

import _socket
import functools
import json
import os
import random
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.threads import Thread, sleep, stack_of, thread_id
from itwin_profile.monitor.locations import Frame, users_frame
from itwin_profile.monitor.phases import current_tracker
from itwin_profile.monitor.switching import on_time

_SAMPLED_WORKERS = 2  # They all do the same.
_MIN_PERIOD_S = 0.03
_MAX_PERIOD_S = 0.5
_SEND_PERIOD_S = 0.25
_MAX_LINES = 100


class WorkerSamples:
    """The trainer's end: the seconds that workers have spent fetching at each line, and those lines' texts."""

    def __init__(self) -> None:
        self.address = f"\0itwin-profile-workers-{os.urandom(8).hex()}"
        self.seconds: dict[str, float] = {}
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        with suppress(OSError):
            self._socket.bind(self.address)

    def receive(self) -> dict[str, str]:
        """Take in what has come, and return the text of each line that is new."""
        sources = {}
        with suppress(OSError, ValueError, TypeError):
            while True:
                for location, source, seconds in json.loads(self._socket.recv(1 << 16)):
                    if location not in self.seconds and len(self.seconds) < _MAX_LINES:
                        self.seconds[str(location)], sources[str(location)] = 0.0, str(source)
                    if location in self.seconds:
                        self.seconds[location] += float(seconds)
        return sources

    def close(self) -> None:
        self._socket.close()


def follow_workers(worker: ModuleType) -> None:
    """A loader looks its workers' function up as it starts them, by fork or by spawn."""
    worker._worker_loop = _WorkerLoop(worker._worker_loop, None)  # type: ignore[attr-defined]


class _WorkerLoop:
    """torch's loop, beside a thread that samples it."""

    def __init__(self, loop: Any, address: str | None) -> None:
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


def _sample(thread: int, address: str) -> None:
    began_at = sampled_at = sent_at = time.monotonic()
    seconds: Counter[tuple[str, str]] = Counter()
    scatter = random.Random()  # Not the global one, which torch has seeded for the user.
    with closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as sender:
        sender.setblocking(False)
        while getattr(sys.modules["torch.utils.data"].get_worker_info(), "id", 0) < _SAMPLED_WORKERS:
            pause_s = scatter.uniform(0, 2) * min(max((sampled_at - began_at) / 400, _MIN_PERIOD_S), _MAX_PERIOD_S)
            due = time.monotonic() + pause_s
            sleep(pause_s)
            with on_time(due):
                frame, now = _fetching_frame(thread), time.monotonic()
            if frame:
                seconds[frame.location, frame.source] += now - sampled_at  # type: ignore[assignment]
            sampled_at = now
            if seconds and now - sent_at >= _SEND_PERIOD_S:
                try:
                    sender.sendto(json.dumps([[*line, each] for line, each in seconds.items()]).encode(), address)
                except BlockingIOError:
                    continue
                sent_at, seconds = now, Counter()


def _fetching_frame(thread: int) -> Frame | None:
    """The user's innermost line, while the worker makes a batch."""
    frames = [Frame(frame.f_code, frame.f_lineno or 0) for frame in stack_of(thread, 100)]
    depth = next((depth for depth, frame in enumerate(frames) if frame.name.endswith("/_utils/fetch.py:fetch")), None)
    return None if depth is None else users_frame(frames[: depth + 1])
