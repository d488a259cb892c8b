"""Opens recordings for reading: whole or cut off, finished or growing, sound or damaged.

What is damaged is passed over, and noted in `Stream.damaged_files`. What cannot be read at all is a `RecordingError`.
"""

import math
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.common.log import Warn, warn_once
from itwin_profile.common.processes import is_running
from itwin_profile.errors import RecordingError
from itwin_profile.recording import events, format_1, tallies
from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.files import FileSource
from itwin_profile.recording.layout import (
    EVENTS_SUFFIX,
    MAX_CALL_S,
    MAX_FILE_BYTES,
    StreamFiles,
    find_streams,
    parts_of,
    stream_ids,
)
from itwin_profile.recording.samples import ROW_FORMAT, ROW_MARK, Flag, Row, RowFormat, is_sound, read_last_interval

if TYPE_CHECKING:
    from numpy.typing import NDArray

DEAD_AFTER_SILENCE_S = 60.0
_BULKY = (b'{"event":"log",', b'{"event":"excerpt",', b'{"event":"mark",')  # The last is of format 1.
_CHUNK_ROWS = 1 << 13
_MAX_AMOUNT = 1e36  # A tally holds FLOPs too.


@dataclass(frozen=True, eq=False)
class Stream:
    """One rank's part of one measured call, or a trainer's own log. Files are read once, on first use."""

    files: StreamFiles
    start: Start
    known_events: list[Event] | None = None  # in place of the files', for a caller that has them already
    known_profile: Event | None = None
    damaged_files: set[Path] = field(default_factory=set)  # of those that have been read

    @property
    def global_rank(self) -> int:
        return self.start.rank.global_rank

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for a copy of the stream, whatever its files are called."""
        return (self.start.kind, self.start.job.job_id, self.start.host, self.global_rank, self.start.unix_time)

    def read_events(self, offset: int = 0) -> tuple[list[Event], int]:
        """The events from `offset` on, less the bulky kinds, and the offset after them."""
        found = []
        for line in events.read_lines(self.files.events, offset):
            offset += len(line)
            if not line.startswith(_BULKY):
                found += self._checked(line)
        return found, offset

    def read_excerpts(self) -> list[Event]:
        """They are read each time, so that a job of many ranks does not hold them all."""
        lines = (line for line in events.read_lines(self.files.events) if line.startswith(b'{"event":"excerpt",'))
        return [event for line in lines for event in self._checked(line)]

    @cached_property
    def _events(self) -> list[Event]:
        return self.read_events()[0] if self.known_events is None else self.known_events

    def with_more(self, more_events: list[Event], profile: Event) -> "Stream":
        return replace(self, known_events=[*self._events, *more_events], known_profile=profile)

    def events(self, *kinds: str) -> Iterator[Event]:
        return (event for event in self._events if event["event"] in kinds)

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self._events) if event["event"] == kind), None)

    @property
    def outcome(self) -> str | None:
        """returned, raised or killed; None if the writer has not said."""
        end = self.last("end")
        return end["outcome"] if end else None

    @property
    def ended_at(self) -> float:
        """In Unix time. For a writer that was killed, when it last wrote."""
        if end := self.last("end"):
            return float(self.start.unix_time + end["elapsed_s"])
        paths = (self.files.events, parts_of(self.files.samples)[-1])
        return max(path.stat().st_mtime for path in paths if path.exists())

    @cached_property
    def last_row_s(self) -> float:
        """How far the samples reach."""
        return max((row.elapsed_s for row in read_last_interval(self.files.samples)[0]), default=0.0)

    @property
    def is_live(self) -> bool:
        """Whether more may come."""
        return self.is_live_despite(DEAD_AFTER_SILENCE_S)

    def is_live_despite(self, silence_s: float) -> bool:
        """On another machine, only a silence shows that the writer is dead."""
        if self.outcome is not None:
            return False
        if self.start.host == socket.gethostname():
            return is_running(self.start.pid, since=self.start.unix_time)
        return time.time() - self.ended_at < silence_s + 3 * self.start.settings.probing_interval

    @cached_property
    def profile(self) -> Event:
        """The newest of what the sampler had learnt: of the sensors, the power levels and the steps' lengths."""
        if self.known_profile is not None:
            return self.known_profile
        if self.outcome and self.files.profile.exists() and not events.ends_soundly(self.files.profile):
            self.damaged_files.add(self.files.profile)
        return events.read_last(self.files.profile, "profile") or {}

    def earlier_profiles(self, count: int) -> list[Event]:
        """About `count` of them, oldest first."""
        return [event for event in events.read_spread(self.files.profile, count) if event["event"] == "profile"]

    def rows(self, first_row: int = 0, max_rows: float = math.inf) -> "NDArray[Any]":
        """The sound rows of whole intervals, as a structured array with the columns of `samples.Row`."""
        import numpy as np

        rows = self._stored_rows(first_row, max_rows)
        rows = self._keep(rows, _in_order(rows["elapsed_s"]), self.files.samples)
        if rows.dtype != (wanted := _dtype(ROW_FORMAT)):
            stored, rows = rows, np.full(len(rows), np.array(tuple(Row(0.0)), wanted))
            for name in ROW_FORMAT.columns.keys() & set(stored.dtype.names or ()):
                rows[name] = stored[name]
        interval_ends = np.flatnonzero(rows["flags"] & int(Flag.LAST_DEVICE))
        return rows[: interval_ends[-1] + 1 if len(interval_ends) else 0]

    def tallies(self, offset: int = 0) -> tuple["NDArray[Any]", int]:
        """The sound tallies from `offset` on, as a structured array, and the offset after them."""
        import numpy as np

        source = FileSource(self.files.tallies)
        data = source.read(offset, max(source.size - offset, 0))
        records = np.frombuffer(data, np.dtype(tallies.COLUMNS), count=len(data) // tallies.RECORD.size)
        is_kept = (records["mark"] == ROW_MARK) & (np.abs(records["elapsed_s"]) <= MAX_CALL_S)
        is_kept &= np.abs(records["amounts"]).max(axis=1, initial=0) <= _MAX_AMOUNT
        if self.outcome and len(data) > records.nbytes:
            self.damaged_files.add(source.path)
        return self._keep(records, is_kept, source.path), offset + records.nbytes

    def _stored_rows(self, first_row: int, max_rows: float) -> "NDArray[Any]":
        import numpy as np

        source = FileSource(self.files.samples)
        if (layout := RowFormat.read(source)) is None:
            if self.outcome and self.start.kind == "measurement":
                self.damaged_files.add(source.path)
            return np.empty(0, _dtype(ROW_FORMAT))

        chunks = [np.empty(0, _dtype(layout))]
        offset = layout.header_bytes + first_row * layout.row_bytes
        end = offset + max_rows * layout.row_bytes
        while offset < end and len(data := source.read(offset, _CHUNK_ROWS * layout.row_bytes)) >= layout.row_bytes:
            chunk = np.frombuffer(data, chunks[0].dtype, count=len(data) // layout.row_bytes)
            offset += chunk.nbytes
            chunks.append(self._keep(chunk, is_sound(chunk, layout.columns), source.path))
        return np.concatenate(chunks)

    def _keep(self, records: "NDArray[Any]", is_kept: "NDArray[Any]", path: Path) -> "NDArray[Any]":
        if is_kept.all():
            return records
        self.damaged_files.add(path)
        return records.compress(is_kept)

    def _checked(self, line: bytes) -> list[Event]:
        if (event := events.decode(line)) is None:
            self.damaged_files.add(self.files.events)
            return []
        return format_1.upgrade_event(event)


@dataclass(frozen=True)
class Recording:
    """A job's folder, and the streams in it."""

    folder: Path
    streams: list[Stream]  # oldest first

    @property
    def job_id(self) -> str:
        return self.streams[0].start.job.job_id if self.streams else self.folder.name

    @property
    def calls(self) -> list[Stream]:
        return [stream for stream in self.streams if stream.start.kind == "measurement"]


def name_in_tracker(stream: Stream) -> str | None:
    """The name that a trainer or a logger gave to the job's run."""
    event = events.read_last(stream.files.events, "tracker", b'"event":"tracker"')
    return event.get("run_name") if event else None


def open_stream(files: StreamFiles) -> Stream | None:
    """None if its first event is not whole."""
    try:
        _refuse_foreign_sizes(files)
        start = events.read_start(files.events)
    except OSError as error:
        raise RecordingError(f"{error.filename or files.events} cannot be read ({error.strerror})") from error
    return Stream(files, start) if start else None


def read_streams(job_folder: Path, global_rank: int | None = None) -> list[Stream]:
    return distinct(filter(None, map(open_stream, find_streams(job_folder, global_rank))))


def distinct(streams: Iterable[Stream]) -> list[Stream]:
    """Oldest first. Of the copies of one stream, the longest counts, and else the one under its own name."""
    best: dict[object, Stream] = {}
    for stream in streams:
        rival = best.setdefault(stream.identity, stream)
        if rival is not stream:
            best[stream.identity] = max(
                rival, stream, key=lambda stream: (sum(_sizes(stream.files).values()), -len(stream.files.stream_id))
            )
    return sorted(best.values(), key=lambda stream: stream.start.unix_time)


def job_folders(savedir: Path, warn: Warn = warn_once) -> list[Path]:
    """The jobs in `savedir`, the most recently started last. A link or a copy is left out, and a damaged job named."""
    jobs: dict[object, tuple[float, bool, bool, Path]] = {}
    for folder in filter(Path.is_dir, savedir.iterdir()):
        try:
            first_rank = min((path.parent for path in folder.glob(f"rank-*/*{EVENTS_SUFFIX}")), default=folder)
            opened = (
                open_stream(StreamFiles(first_rank, stream_id))
                for stream_id in stream_ids(first_rank)
                if first_rank != folder
            )
            streams = distinct(filter(None, opened))
        except RecordingError as error:
            warn(f"skipping the job {folder.name}: {error}")
            continue
        if streams:
            is_original = folder.name == streams[0].start.job.job_id
            job = (streams[-1].start.unix_time, is_original, not folder.is_symlink(), folder)
            jobs[streams[0].identity] = max(job, jobs.get(streams[0].identity, job))
    return [job[-1] for job in sorted(jobs.values())]


def open_recording(path: str | Path) -> Recording:
    """Open a job's folder, or the newest job in a `savedir`."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise RecordingError(f"{folder} is not a folder; give a job's name, id or folder, a savedir or runs:/<id>")
    if find_streams(folder):
        return Recording(folder, read_streams(folder))
    for job in reversed(job_folders(folder)):
        try:
            return Recording(job, read_streams(job))
        except RecordingError as error:
            warn_once(f"skipping the job {job.name}: {error}")
    raise RecordingError(f"there is no recording in {folder}; give a job's name, id or folder, a savedir or runs:/<id>")


def _in_order(times_s: "NDArray[Any]") -> "NDArray[Any]":
    """Selects times that never go back. A damaged one may be too late or too early, so the larger choice counts."""
    import numpy as np

    is_not_late = times_s <= np.minimum.accumulate(times_s[::-1])[::-1]
    if is_not_late.all():
        return is_not_late
    is_not_early = times_s >= np.maximum.accumulate(times_s)
    return max(is_not_late, is_not_early, key=np.count_nonzero)


def _sizes(files: StreamFiles) -> dict[Path, int]:
    return {path: path.stat().st_size for path in files.existing()}


def _refuse_foreign_sizes(files: StreamFiles) -> None:
    """Our files roll over long before the limit. Those of format 1 did not, but they end with a sound row."""
    for path, size in _sizes(files).items():
        if size > MAX_FILE_BYTES and not (path == files.samples and read_last_interval(path)[0]):
            raise RecordingError(f"{path} is larger than {MAX_FILE_BYTES // 10**9} GB, the limit of a recording")


def _dtype(layout: RowFormat) -> Any:
    import numpy as np

    return np.dtype([(name, f"<{code}") for name, code in layout.columns.items()])
