"""The steps of a rank's series, which go on from one call to the next."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import add
from typing import Any

from itwin_profile.errors import RecordingError
from itwin_profile.loggers.entries import Entry, Metrics
from itwin_profile.recording import events
from itwin_profile.recording.events import Start
from itwin_profile.recording.layout import StreamFiles, stream_ids
from itwin_profile.recording.metrics import PACE_AXIS, is_cumulative, logged_values
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.recording.reader import Stream, open_stream
from itwin_profile.recording.samples import Flag, read_last_interval
from itwin_profile.recording.warmup import EPSILON_S, skipped_s
from itwin_profile.settings import Settings


def interval_number(elapsed_s: float, skipped_s: float, settings: Settings) -> int:
    """Counts from the first interval that is logged."""
    # A warm-up that is no multiple of the interval makes the call's first interval short.
    grid_start_s = skipped_s or -(-settings.warmup_time % settings.probing_interval)
    return max(math.ceil((elapsed_s - grid_start_s) / settings.probing_interval - EPSILON_S) - 1, 0)


def step_of(number: int, settings: Settings) -> int:
    """Whole seconds since the series began, or the point's number where points are under a second apart."""
    return number if settings.logged_interval_s < 1 else int(number * settings.logged_interval_s + 1e-6)


@dataclass(frozen=True)
class SeriesOffset:
    """Where a rank's series stand after some calls, so that the next call can go on from there."""

    steps: dict[str, int] = field(default_factory=dict)  # the next step, by axis
    totals: dict[str, float] = field(default_factory=dict)  # the last value, by cumulative key

    def apply(self, entry: Entry) -> Entry:
        if not isinstance(entry, Metrics) or entry.axis == "step":
            return entry
        values = {key: value + self.totals.get(key, 0) for key, value in entry.values.items()}
        return entry._replace(values=values, step=entry.step + self.steps.get(entry.axis, 0))

    def after(self, entries: list[Entry]) -> "SeriesOffset":
        moved = SeriesOffset(dict(self.steps), dict(self.totals))
        for entry in entries:
            if isinstance(entry, Metrics) and entry.axis != "step":
                moved.steps[entry.axis] = entry.step + 1
                moved.totals.update({key: value for key, value in entry.values.items() if is_cumulative(key)})
        return moved

    def combine(self, other: "SeriesOffset", how: Callable[[Any, Any], Any]) -> "SeriesOffset":
        """`how` is `max` for the further of two offsets, and `add` for one after the other."""
        pairs: list[tuple[Any, Any]] = [(self.steps, other.steps), (self.totals, other.totals)]
        return SeriesOffset(*({key: how(a.get(key, 0), b.get(key, 0)) for key in {*a, *b}} for a, b in pairs))


def series_length(stream: Stream) -> SeriesOffset:
    """How far one stream moves the series. It reads only the ends of the files."""
    length, settings = SeriesOffset(), stream.start.settings
    if stream.start.kind != "measurement":
        return length
    if rows := read_last_interval(stream.files.samples)[0]:
        skipped = skipped_s(settings.warmup_time, rows[0].elapsed_s, stream.start.min_after_warmup_s)
        number = interval_number(rows[0].elapsed_s, skipped, settings) // settings.samples_per_point
        values = logged_values([[row._replace(flags=Flag.FINAL) for row in rows]])
        length = length.after([Metrics(values, step_of(number, settings), 0, "time")])
    if epoch := events.read_last(stream.files.events, "epoch", b'"event":"epoch"'):
        length.steps["epoch"] = epoch["number"] + 1
    if pace := events.read_last(stream.files.events, "log", f'"axis":"{PACE_AXIS}"'.encode()):
        length.steps[PACE_AXIS] = pace["step"] + 1
    return length


def offset_on_disk(files: StreamFiles, start: Start) -> SeriesOffset:
    """Where the rank's earlier calls in the same folder left the series. It goes back to one that recorded its own."""
    offset = SeriesOffset()
    for stream_id in reversed(stream_ids(files.folder)):
        with suppress(RecordingError):  # A damaged call must not stop this one's delivery.
            stream = open_stream(StreamFiles(files.folder, stream_id))
            if stream and stream.start.kind == "measurement" and stream.start.unix_time < start.unix_time:
                offset = offset.combine(series_length(stream), add)
                if own := events.read_last(stream.files.events, "series"):
                    return offset.combine(from_known_keys(SeriesOffset, own), add)
    return offset


def offset_after(streams: Iterable[Stream], before: SeriesOffset | None = None) -> SeriesOffset:
    offset = before or SeriesOffset()
    for stream in streams:
        offset = offset.combine(series_length(stream), add)
    return offset
