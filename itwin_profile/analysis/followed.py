"""Follows one stream of a recording as it grows, reading each byte once."""

import math
from dataclasses import replace

import numpy as np

from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.layout import StreamFiles
from itwin_profile.recording.reader import Stream
from itwin_profile.timeline.calls import Call, make_call, with_bounded_size
from itwin_profile.timeline.condensing import condense
from itwin_profile.timeline.tallies import Tallies
from itwin_profile.timeline.traces import Array

RECENT_INTERVALS = 600  # At least this many of the newest intervals are kept as they were recorded.
_MAX_CELLS = 600  # about the pixels of a chart
_UNSHOWN_EVENTS = ("epoch", "cut")  # They pile up, and no live view needs them.


class FollowedStream:
    """A growing stream. `rows` holds the whole call in a bounded size: its older part is condensed."""

    def __init__(self, files: StreamFiles, start: Start) -> None:
        self._files, self._start = files, start
        self.rank: int | None = start.rank.global_rank  # in the job; None for a launcher or a helper
        self._events: list[Event] = []
        self._event_bytes_read = self._tally_bytes_read = 0
        self._condensed_until_s = 0.0
        self._tallies = Tallies.of_list([], [])
        self.stream = Stream(files, start, self._events)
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
        return float(interval_s * 2 ** math.ceil(math.log2(max(self.duration_s / interval_s / _MAX_CELLS, 1))))

    def read_new(self) -> None:
        news, self._event_bytes_read = self.stream.read_events(self._event_bytes_read)
        self._events += [event for event in news if event["event"] not in _UNSHOWN_EVENTS]
        self.stream = Stream(self._files, self._start, self._events)  # A new one reads the newest profile.
        self._read_new_rows()

        records, self._tally_bytes_read = self.stream.tallies(self._tally_bytes_read)
        new_tallies = Tallies.of_records(self.stream.events("tally"), records)
        self._tallies = with_bounded_size(self._tallies.followed_by(new_tallies), self.stream, self.duration_s)

    def call(self) -> Call:
        return make_call(self.stream, self.rows, self._tallies)

    def even_rows(self) -> Array:
        """The whole call in cells of one length, as a chart wants it."""
        return self.rows if self.cell_s == self._start.settings.probing_interval else condense(self.rows, self.cell_s)

    def even_call(self) -> Call:
        """As if it had been recorded at an interval of `cell_s`."""
        settings = replace(self._start.settings, probing_interval=self.cell_s, log_interval=None)
        stream = replace(self.stream, start=replace(self._start, settings=settings))
        return make_call(stream, self.even_rows(), self._tallies)

    def _read_new_rows(self) -> None:
        new = self.stream.rows(self._rows_read)
        self._rows_read += len(new)
        # Damaged rows are not counted, so after one the reading begins a little early.
        new = new[new["elapsed_s"] > self.duration_s]
        if len(new):
            self.rows = np.concatenate([self.rows, new])
        if self.duration_s - self._condensed_until_s > 1.5 * self.recent_s:
            self._condensed_until_s = self.duration_s - self.recent_s
            old = np.searchsorted(self.rows["elapsed_s"], self._condensed_until_s, side="right")
            self.rows = np.concatenate([condense(self.rows[:old], self.cell_s), self.rows[old:]])
