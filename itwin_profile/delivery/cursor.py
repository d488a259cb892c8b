"""Reads what one stream has to deliver: its logged entries, and its samples as points.

The points depend on the recording alone. A point that is sent twice is therefore the same point, and a
position means the same to every process that delivers the stream.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from itwin_profile.delivery.series import interval_number, step_of
from itwin_profile.loggers.entries import ENTRY_TYPES, Artifact, Entry, Metrics
from itwin_profile.recording import events
from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.files import ByteSource, FileSource
from itwin_profile.recording.layout import MAX_LINE_BYTES, StreamFiles
from itwin_profile.recording.metrics import is_cumulative, logged_values
from itwin_profile.recording.reader import Stream
from itwin_profile.recording.samples import Flag, Row, RowFormat
from itwin_profile.recording.warmup import EPSILON_S, skipped_s
from itwin_profile.recording.writer import StreamWriter

Position = tuple[int, int]  # how many logged entries, and how many points, are behind
_BATCH_VALUES = 800  # MLflow takes 1,000 in a request.
_LOOK_AHEAD = 200
_DELIVERED_EVENTS = (b'{"event":"log",', b'{"event":"phase",', b'{"event":"end",')


class RecordingCursor:
    """A position in one stream. A batch counts as delivered once the next is asked for, and else comes again."""

    def __init__(self, files: StreamFiles, start: Start, event_source: ByteSource, sample_source: ByteSource) -> None:
        self.files, self.start = files, start
        self.position: Position = (0, 0)
        self.is_at_end = False  # whether the stream has ended, and the newest batch holds all that was left
        self._event_source, self._event_offset, self._has_end_event = event_source, 0, False
        self._sample_source, self._followed_offset = sample_source, 0
        self._phase_names: dict[int, str] = {}
        self._points = PointReader(start, sample_source, self._phase_names.get)
        self._unread_points: Iterator[Metrics] = iter(())
        self._queues: tuple[deque[Entry], deque[Entry]] = (deque(), deque())  # logged entries, points

    @classmethod
    def of_writer(cls, writer: StreamWriter, start: Start) -> "RecordingCursor":
        return cls(writer.files, start, writer.events, writer.samples)

    @classmethod
    def of_stream(cls, stream: Stream) -> "RecordingCursor":
        return cls(stream.files, stream.start, FileSource(stream.files.events), FileSource(stream.files.samples))

    def again(self, start: Start) -> "RecordingCursor":
        """A new cursor at the beginning of the same stream, which makes its points as `start` says."""
        return RecordingCursor(self.files, start, self._event_source, self._sample_source)

    def new_events(self, *kinds: str) -> list[Event]:
        """The events of some kinds since the last call, however far the position is from them."""
        found, prefixes = [], tuple(f'{{"event":"{kind}",'.encode() for kind in kinds)
        while lines := self._read_lines(self._followed_offset):
            self._followed_offset += len(lines)
            found += [events.decode(line) for line in lines.splitlines() if line.startswith(prefixes)]
        return [event for event in found if event]

    def batches(self, has_ended: bool, max_values: int = _BATCH_VALUES) -> Iterator[tuple[list[Entry], Position]]:
        """Each new batch, and the position after it. `has_ended` says that nothing more will be written."""
        has_more = True
        while has_more:  # It ends on catching up, since a running stream always has a little more.
            has_more = not self._fill(has_ended)
            batch: list[Entry] = []
            position, room = list(self.position), max_values
            for which, queue in enumerate(self._queues):
                for entry in queue:
                    if room <= 0:
                        has_more = True
                        break
                    room -= 1 if isinstance(entry, Artifact) else max(len(entry.values), 1)
                    batch.append(entry)
                    position[which] += 1
            self.is_at_end = has_ended and self._has_end_event and not has_more
            if batch:
                yield batch, (position[0], position[1])
                self.advance(position, has_ended)

    def advance(self, target: Sequence[int], has_ended: bool) -> None:
        """Move past a delivered batch, or past what another process has delivered."""
        position = list(self.position)
        for which, queue in enumerate(self._queues):
            while position[which] < target[which]:
                if not queue:
                    self._fill(has_ended)
                if not queue:
                    break
                queue.popleft()
                position[which] += 1
        self.position = (position[0], position[1])

    def _fill(self, has_ended: bool) -> bool:
        """Read ahead. Returns whether the queues now hold all that has been written."""
        logged, points = self._queues
        while len(logged) < _LOOK_AHEAD and self._read_events():
            pass
        points.extend(islice(self._unread_points, _LOOK_AHEAD - len(points)))
        if len(points) < _LOOK_AHEAD:
            self._unread_points = self._points.read(has_ended)
            points.extend(islice(self._unread_points, _LOOK_AHEAD - len(points)))
        return max(len(logged), len(points)) < _LOOK_AHEAD

    def _read_lines(self, offset: int) -> bytes:
        """Some whole lines of the event file, or none at its end."""
        size = 1 << 16
        while b"\n" not in (data := self._event_source.read(offset, size)):
            if len(data) < size or size > MAX_LINE_BYTES:
                return b""
            size *= 4
        return data[: data.rfind(b"\n") + 1]

    def _read_events(self) -> bool:
        if not (data := self._read_lines(self._event_offset)):
            return False
        lines = data.split(b"\n")[:-1]
        self._event_offset += len(data)
        for event in filter(None, (events.decode(line) for line in lines if line.startswith(_DELIVERED_EVENTS))):
            self._has_end_event |= event["event"] == "end"
            if event["event"] == "phase":
                self._phase_names[event["number"]] = event["path"]
            elif event["event"] == "log" and (kind := ENTRY_TYPES.get(event["type"])):
                entry = kind(**{name: event[name] for name in kind._fields if name in event})
                if isinstance(entry, Artifact):
                    entry = entry._replace(path=str(self.files.folder / entry.path))
                self._queues[0].append(entry)
        return True


class PointReader:
    """Turns a growing sample file into points: one for each logged interval after the warm-up."""

    def __init__(self, start: Start, source: ByteSource, phase_name: Callable[[int], str | None]) -> None:
        self._start, self._settings, self._source, self._phase_name = start, start.settings, source, phase_name
        self._layout: RowFormat | None = None
        self._offset = 0
        self._skipped_s: float | None = None  # until the call has outlasted its warm-up, or has ended
        self._group: list[list[Row]] = []
        self._has_logged = False

    def read(self, has_ended: bool) -> Iterator[Metrics]:
        """The points that are new."""
        if self._skipped_s is None:
            if (skipped := self._find_skipped_s(has_ended)) is None:
                return
            self._skipped_s, self._offset = skipped, 0
        per_point = self._settings.samples_per_point
        for rows in self._new_intervals():
            has_ended |= bool(rows[0].flags & Flag.FINAL)
            if rows[0].elapsed_s > self._skipped_s + EPSILON_S:
                if self._group and self._number(self._group[0]) // per_point != self._number(rows) // per_point:
                    yield from self._close_group()
                self._group.append(rows)
                if self._number(rows) % per_point == per_point - 1:
                    yield from self._close_group()
        if has_ended and self._group:
            yield from self._close_group()

    def _find_skipped_s(self, has_ended: bool) -> float | None:
        for rows in self._new_intervals():
            skipped = skipped_s(self._settings.warmup_time, rows[0].elapsed_s, self._start.min_after_warmup_s)
            if skipped == self._settings.warmup_time or rows[0].flags & Flag.FINAL:
                return skipped
        return 0.0 if has_ended else None

    def _new_intervals(self) -> Iterator[list[Row]]:
        if layout := self._layout or RowFormat.read(self._source):
            self._layout = layout
            for rows, end in layout.intervals(self._source, self._offset or layout.header_bytes):
                self._offset = end
                yield rows

    def _number(self, rows: list[Row]) -> int:
        return interval_number(rows[0].elapsed_s, self._skipped_s or 0.0, self._settings)

    def _close_group(self) -> Iterator[Metrics]:
        group, self._group = self._group, []
        last, values = group[-1][0], logged_values(group)
        # So that sum x interval stays the energy, a last stub of an interval counts as one, or as none.
        is_stub = sum(rows[0].duration_s for rows in group) < self._settings.logged_interval_s / 2
        if is_stub and self._has_logged and last.flags & Flag.FINAL:
            values = {key: value for key, value in values.items() if is_cumulative(key)}
        if values:
            self._has_logged = True
            read_at_s = last.elapsed_s - (last.age_s if last.covered_s else 0)
            step = step_of(self._number(group[0]) // self._settings.samples_per_point, self._settings)
            timestamp_ms = round((self._start.unix_time + read_at_s) * 1e3)
            yield Metrics(values, step, timestamp_ms, "time", self._phase_name(last.phase))
