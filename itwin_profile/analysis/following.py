"""Follows one stream of a recording as it grows, reading each byte once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from itwin_profile.analysis.condensing import condense
from itwin_profile.analysis.traces import Array, Call, load_call
from itwin_profile.recording import events
from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.layout import StreamFiles
from itwin_profile.recording.reader import Stream

RECENT_INTERVALS = 600  # At least this many of the newest intervals are kept as they were recorded.
_MOST_CELLS = 600
_UNUSED_EVENTS = ("log", "epoch", "excerpt")  # They pile up, and no live view shows them.


@dataclass(frozen=True)
class _KnownStream(Stream):
    """A stream whose events have been read already."""

    known: list[Event] = field(default_factory=list)

    def events(self, *names: str) -> Iterator[Event]:
        return (event for event in self.known if event["event"] in names)

    def last(self, name: str) -> Event | None:
        return next((event for event in reversed(self.known) if event["event"] == name), None)


class FollowedStream:
    """`rows` holds the whole call in a bounded size: its older part is condensed."""

    def __init__(self, files: StreamFiles, start: Start) -> None:
        self._files, self._start = files, start
        self._events: list[Event] = []
        self._event_bytes_read = self._rows_read = 0
        self._condensed_until_s = 0.0
        self.stream = _KnownStream(files, start, self._events)
        self.rows = self.stream.rows()
        self._rows_read = len(self.rows)

    @property
    def duration_s(self) -> float:
        return float(self.rows["elapsed_s"][-1]) if len(self.rows) else 0.0

    @property
    def recent_s(self) -> float:
        return RECENT_INTERVALS * self._start.settings.probing_interval

    @property
    def cell_s(self) -> float:
        """It doubles as the call grows, so that each old cell falls into one new one."""
        interval_s = self._start.settings.probing_interval
        return float(interval_s * 2 ** math.ceil(math.log2(max(self.duration_s / interval_s / _MOST_CELLS, 1))))

    def read_new(self) -> None:
        with self._files.events.open("rb") as file:
            file.seek(self._event_bytes_read)
            data = file.read()
        self._event_bytes_read += data.rfind(b"\n") + 1
        self._events += [event for event in events.decode(data) if event["event"] not in _UNUSED_EVENTS]
        self.stream = _KnownStream(self._files, self._start, self._events)  # A new one reads the newest profile.
        new = self.stream.rows(self._rows_read)
        # Damaged rows are not counted, so after one the reading begins a little early.
        self._rows_read += len(new)
        if len(new := new[new["elapsed_s"] > self.duration_s]):
            self.rows = np.concatenate([self.rows, new])
        if self.duration_s - self._condensed_until_s > 1.5 * self.recent_s:
            self._condensed_until_s = self.duration_s - self.recent_s
            old = np.searchsorted(self.rows["elapsed_s"], self._condensed_until_s, side="right")
            self.rows = np.concatenate([condense(self.rows[:old], self.cell_s), self.rows[old:]])

    def call(self) -> Call:
        return load_call(self.stream, self.rows)

    def even_rows(self) -> Array:
        """The whole call in cells of one length, as a chart wants it."""
        return self.rows if self.cell_s == self._start.settings.probing_interval else condense(self.rows, self.cell_s)

    def even_call(self) -> Call:
        """As if it had been recorded at an interval of `cell_s`."""
        settings = replace(self._start.settings, probing_interval=self.cell_s, log_interval=None)
        return load_call(replace(self.stream, start=replace(self._start, settings=settings)), self.even_rows())
