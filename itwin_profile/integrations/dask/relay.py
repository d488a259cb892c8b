"""Collects what a rank prints and reports, for the caller to see as it happens."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

import cloudpickle

from itwin_profile.common.threads import Thread, thread_id

_MAX_WAITING = 10_000


@dataclass(frozen=True)
class Printed:
    """A line that a rank has printed."""

    rank: int
    stream: str  # "stdout" or "stderr"
    line: str


@dataclass(frozen=True)
class Reported:
    """What a rank has passed to `report_progress`."""

    rank: int
    pickled_values: bytes


class OutputCapture:
    """Holds a rank's lines and reports until they are sent."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.threads = {threading.current_thread()}  # whose output is the rank's; other tasks keep theirs
        self._waiting: deque[Printed | Reported] = deque(maxlen=_MAX_WAITING)

    def put(self, message: Printed | Reported) -> None:
        self._waiting.append(message)

    def take(self) -> list[Printed | Reported]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    @contextmanager
    def capturing(self) -> Iterator[None]:
        global _active
        diversions = {name: _Diversion(self, name, getattr(sys, name)) for name in ("stdout", "stderr")}
        for name, diversion in diversions.items():
            setattr(sys, name, diversion)
        _active = self
        try:
            yield
        finally:
            _active = None
            self.threads.clear()  # A logging handler may hold on to a diversion.
            for name, diversion in diversions.items():
                diversion.end_line()
                setattr(sys, name, diversion.original)


_active: OutputCapture | None = None


def report_progress(**values: Any) -> None:
    """From inside a rank, pass `values` to the caller's `on_progress`. Anywhere else it does nothing."""
    if (relay := _active) is not None:
        relay.put(Reported(relay.rank, cloudpickle.dumps(values)))


class _Diversion:
    """Stands in for a standard stream, and turns what the rank's threads write into messages."""

    def __init__(self, relay: OutputCapture, name: str, original: TextIO) -> None:
        self._relay, self._name, self.original = relay, name, original
        self._unfinished = ""

    def write(self, text: str) -> int:
        is_monitors = thread_id() in Thread.running  # Those threads tell of a missing GPU or an unreachable tracker.
        if not (self._relay.threads and (is_monitors or threading.current_thread() in self._relay.threads)):
            return self.original.write(text)
        *lines, self._unfinished = map(_as_last_drawn, (self._unfinished + text).split("\n"))
        for line in lines:
            self._relay.put(Printed(self._relay.rank, self._name, line.rstrip("\r")))
        return len(text)

    def end_line(self) -> None:
        if self._unfinished.strip():
            self._relay.put(Printed(self._relay.rank, self._name, self._unfinished.rstrip("\r")))

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def _as_last_drawn(line: str) -> str:
    """A progress bar redraws its line after each carriage return."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]
