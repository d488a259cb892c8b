"""Everything that one stream has to deliver, in batches, from any position."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from itwin_profile.delivery.points import PointReader, is_cumulative
from itwin_profile.loggers.entries import ENTRY_TYPES, Artifact, Entry, Metrics
from itwin_profile.recording import events
from itwin_profile.recording.events import Start
from itwin_profile.recording.journal import ByteSource, FileSource
from itwin_profile.recording.layout import StreamFiles
from itwin_profile.recording.reader import Stream, read_streams
from itwin_profile.recording.writer import StreamWriter

Position = tuple[int, int]  # how many logged entries, and how many points, are behind
_BATCH_VALUES = 800  # MLflow takes 1,000 in a request.
_LOOK_AHEAD = 100


def log_event(entry: Entry) -> dict[str, Any]:
    """The event that puts `entry` into a stream's feed."""
    return {"event": "log", "type": type(entry).__name__, **entry._asdict()}


@dataclass
class Continuation:
    """Where a series stands, so that a later call on the same run can go on from there."""

    steps: dict[str, int] = field(default_factory=dict)  # the next step, by axis
    totals: dict[str, float] = field(default_factory=dict)  # the last value, by cumulative key

    def apply(self, entry: Entry) -> Entry:
        if not isinstance(entry, Metrics) or entry.axis == "step":
            return entry
        values = {key: value + self.totals.get(key, 0) for key, value in entry.values.items()}
        return entry._replace(values=values, step=entry.step + self.steps.get(entry.axis, 0))

    def after(self, entries: list[Entry]) -> "Continuation":
        moved = Continuation(dict(self.steps), dict(self.totals))
        for entry in entries:
            if isinstance(entry, Metrics) and entry.axis != "step":
                moved.steps[entry.axis] = entry.step + 1
                moved.totals.update({key: value for key, value in entry.values.items() if is_cumulative(key)})
        return moved

    def furthest(self, other: "Continuation") -> "Continuation":
        return Continuation(
            {axis: max(self.steps.get(axis, 0), other.steps.get(axis, 0)) for axis in {*self.steps, *other.steps}},
            {key: max(self.totals.get(key, 0), other.totals.get(key, 0)) for key in {*self.totals, *other.totals}},
        )


class Feed:
    """A batch counts as delivered once the next is asked for, so after a failure the same one comes again."""

    def __init__(self, files: StreamFiles, start: Start, event_source: ByteSource, sample_source: ByteSource) -> None:
        self.files, self.start = files, start
        self.position: Position = (0, 0)
        self._event_source = event_source
        self._event_offset = 0
        self._phase_names: dict[int, str] = {}
        self._reader = PointReader(start, sample_source, self._phase_names.get)
        self._unread_points: Iterator[Metrics] = iter(())
        self._queues: tuple[deque[Entry], deque[Entry]] = (deque(), deque())  # logged entries, points

    @classmethod
    def of_writer(cls, writer: StreamWriter, start: Start) -> "Feed":
        return cls(writer.files, start, writer.events, writer.samples)

    @classmethod
    def of_stream(cls, stream: Stream) -> "Feed":
        return cls(stream.files, stream.start, FileSource(stream.files.events), FileSource(stream.files.samples))

    def batches(self, has_ended: bool, most_values: int = _BATCH_VALUES) -> Iterator[tuple[list[Entry], Position]]:
        """Each new batch, and the position after it. `has_ended` says that nothing more will be written."""
        while True:
            batch, position = self._peek(has_ended, most_values)
            if not batch:
                return
            yield batch, position
            self.advance(position, has_ended)

    def _peek(self, has_ended: bool, most_values: int) -> tuple[list[Entry], Position]:
        self._fill(has_ended)
        batch: list[Entry] = []
        position = list(self.position)
        for which, queue in enumerate(self._queues):
            for entry in queue:
                if most_values <= 0:
                    break
                most_values -= 1 if isinstance(entry, Artifact) else len(entry.values)
                batch.append(entry)
                position[which] += 1
        return batch, (position[0], position[1])

    def advance(self, target: Position, has_ended: bool) -> None:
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

    def _fill(self, has_ended: bool) -> None:
        logged, points = self._queues
        if not logged:
            self._read_events()
        for _ in range(2):  # What is left of the last reading, then a new one.
            points.extend(islice(self._unread_points, max(_LOOK_AHEAD - len(points), 0)))
            if len(points) >= _LOOK_AHEAD:
                break
            self._unread_points = self._reader.points(has_ended)

    def _read_events(self) -> None:
        logged, size = self._queues[0], 1 << 16
        while not logged and (data := self._event_source.read(self._event_offset, size)):
            whole = data[: data.rfind(b"\n") + 1]
            if not whole and len(data) < size:
                break
            size *= 1 if whole else 2
            self._event_offset += len(whole)
            for event in events.decode(whole):
                if event["event"] == "phase":
                    self._phase_names[event["number"]] = event["path"]
                elif event["event"] == "log":
                    logged.append(_entry(event, self.files.folder))


def _entry(event: events.Event, folder: Path) -> Entry:
    kind = ENTRY_TYPES[event["type"]]
    entry = kind(**{name: event[name] for name in kind._fields if name in event})
    return entry._replace(path=str(folder / entry.path)) if isinstance(entry, Artifact) else entry


def continuation_on_disk(later: Feed) -> Continuation:
    """Where the series stand after this rank's earlier calls in the same job folder."""
    reached = Continuation()
    for stream in read_streams(later.files.folder.parent, later.start.rank.global_rank):
        if stream.start.kind != "measurement" or stream.start.unix_time >= later.start.unix_time:
            continue
        feed, before = Feed.of_stream(stream), reached
        for batch, _ in feed.batches(has_ended=True):
            reached = reached.after([before.apply(entry) for entry in batch])
    return reached
