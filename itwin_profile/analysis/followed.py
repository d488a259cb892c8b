"""Follows one stream of a recording as it grows, reading each byte once."""

import math
from dataclasses import replace

import numpy as np

from itwin_profile.analysis.traces import Array, Call, load_call
from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.layout import StreamFiles
from itwin_profile.recording.metrics import METRICS
from itwin_profile.recording.reader import Stream
from itwin_profile.recording.samples import Flag

RECENT_INTERVALS = 600  # At least this many of the newest intervals are kept as they were recorded.
_MAX_CELLS = 600
_SUMMED = ("duration_s", "covered_s", "integrated_s")
_PEAKS, _MEANS = ([each.column for each in METRICS if each.over_time == how] for how in ("peak", "mean"))


class FollowedStream:
    """A growing stream. `rows` holds the whole call in a bounded size: its older part is condensed."""

    def __init__(self, files: StreamFiles, start: Start) -> None:
        self._files, self._start = files, start
        self._events: list[Event] = []
        self._event_bytes_read = self._rows_read = 0
        self._condensed_until_s = 0.0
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
        self._events += [event for event in news if event["event"] != "epoch"]  # They pile up, and no view shows them.
        self.stream = Stream(self._files, self._start, self._events)  # A new one reads the newest profile.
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


def condense(rows: Array, cell_s: float) -> Array:
    """One row for each device in each `cell_s`. Energy and coverage stay exact; shorter peaks and gaps blur.

    Columns that are not listed above keep their last value in the cell.
    """
    if not len(rows):
        return rows
    # The warm-up keeps cells of its own, since it stays out of the mean utilisation.
    cells = 2 * np.ceil(rows["elapsed_s"] / cell_s - 1e-9) - ((rows["flags"] & int(Flag.WARMUP)) != 0)
    order = np.lexsort((rows["device"], cells))
    cells, devices = cells[order], rows["device"][order]
    firsts = np.flatnonzero(np.r_[True, (np.diff(cells) != 0) | (np.diff(devices) != 0)])
    merged = rows[order[np.r_[firsts[1:], len(order)] - 1]]
    seconds = rows["duration_s"][order].astype(float)
    for column in _SUMMED:
        merged[column] = np.add.reduceat(rows[column][order], firsts, dtype=float)
    for column in _PEAKS:
        merged[column] = np.fmax.reduceat(rows[column][order], firsts)
    for column in _MEANS:
        values = rows[column][order]
        is_known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            weighted = np.add.reduceat(np.where(is_known, values * seconds, 0.0), firsts)
            merged[column] = weighted / np.add.reduceat(is_known * seconds, firsts)
    ends_interval = np.r_[np.diff(cells[firsts]) != 0, True]
    flags = merged["flags"] | int(Flag.LAST_DEVICE)
    merged["flags"] = np.where(ends_interval, flags, flags ^ int(Flag.LAST_DEVICE))
    return np.asarray(merged)
