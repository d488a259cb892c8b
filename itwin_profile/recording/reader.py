"""Opens recordings, whole or cut off anywhere, finished or still growing."""

import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.errors import RecordingError
from itwin_profile.recording import events, samples
from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.layout import EVENTS_SUFFIX, StreamFiles, find_streams

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SILENT_FOR_GOOD_S = 60.0
_LOG, _EXCERPT = b'{"event":"log",', b'{"event":"excerpt",'


@dataclass(frozen=True)
class Stream:
    """One rank's part of one measured call, or a trainer's own log. Files are read once, on first use."""

    files: StreamFiles
    start: Start

    @property
    def global_rank(self) -> int:
        return self.start.rank.global_rank

    @cached_property
    def _events(self) -> list[Event]:
        """All but the bulky ones: excerpts, and what is only there to be delivered."""
        with self.files.events.open("rb") as file:
            return list(events.decode(b"".join(line for line in file if not line.startswith((_LOG, _EXCERPT)))))

    def excerpts(self) -> list[Event]:
        """Read each time, so that a job of many ranks does not hold them all."""
        with self.files.events.open("rb") as file:
            return list(events.decode(b"".join(line for line in file if line.startswith(_EXCERPT))))

    def events(self, *names: str) -> Iterator[Event]:
        return (event for event in self._events if event["event"] in names)

    def last(self, name: str) -> Event | None:
        return next((event for event in reversed(self._events) if event["event"] == name), None)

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
        return max(path.stat().st_mtime for path in (self.files.events, self.files.samples) if path.exists())

    @property
    def is_live(self) -> bool:
        """Whether more may come. On another machine, only a long silence shows that the writer is dead."""
        if self.outcome is not None:
            return False
        if self.start.host == socket.gethostname():
            return _is_running(self.start.pid, since=self.start.unix_time)
        return time.time() - self.ended_at < _SILENT_FOR_GOOD_S + 3 * self.start.settings.probing_interval

    @cached_property
    def profile(self) -> Event:
        """The newest totals per phase and per line of code."""
        return events.read_last(self.files.profile) or {}

    def rows(self, first_row: int = 0) -> "NDArray[Any]":
        """The sample rows as a structured array with the columns of `samples.Row`."""
        import numpy as np

        dtype = np.dtype([(name, f"<{code}") for name, code in samples.COLUMN_CODES.items()])
        try:
            with self.files.samples.open("rb") as file:
                is_whole = file.readline() == samples.HEADER
                file.seek(first_row * dtype.itemsize, 1)
                data = file.read() if is_whole else b""
        except FileNotFoundError:
            data = b""
        rows = np.frombuffer(data, dtype, count=len(data) // dtype.itemsize)
        is_valid = rows["mark"] == samples.ROW_MARK
        rows = rows if is_valid.all() else rows[is_valid]
        interval_ends = np.flatnonzero(rows["flags"] & int(samples.Flag.LAST_DEVICE))
        return rows[: interval_ends[-1] + 1 if len(interval_ends) else 0]


@dataclass(frozen=True)
class Recording:
    folder: Path
    streams: list[Stream]  # oldest first

    @property
    def job_id(self) -> str:
        return self.streams[0].start.job.job_id if self.streams else self.folder.name

    @property
    def calls(self) -> list[Stream]:
        return [stream for stream in self.streams if stream.start.kind == "measurement"]


def read_streams(job_folder: Path, global_rank: int | None = None) -> list[Stream]:
    starts = ((files, events.read_start(files.events)) for files in find_streams(job_folder, global_rank))
    streams = [Stream(files, start) for files, start in starts if start is not None]
    return sorted(streams, key=lambda stream: stream.start.unix_time)


def job_folders(savedir: Path) -> list[Path]:
    """The jobs in `savedir`, the most recently started last."""
    started = {}
    for folder in filter(Path.is_dir, savedir.iterdir()):
        if first_rank := min((path.parent for path in folder.glob(f"rank-*/*{EVENTS_SUFFIX}")), default=None):
            starts = map(events.read_start, first_rank.glob(f"*{EVENTS_SUFFIX}"))
            started[folder] = max((start.unix_time for start in starts if start), default=0.0)
    return sorted(started, key=lambda folder: started[folder])


def open_recording(path: str | Path) -> Recording:
    """Open a job's folder, or the newest job in a `savedir`."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise RecordingError(f"{folder} is not a folder; give a job's folder, a savedir or runs:/<id>")
    if not find_streams(folder):
        if not (jobs := job_folders(folder)):
            raise RecordingError(f"there is no recording in {folder}; give a job's folder, a savedir or runs:/<id>")
        folder = jobs[-1]
    return Recording(folder, read_streams(folder))


def _is_running(pid: int, since: float) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < since + 2
    except psutil.Error:
        return False
