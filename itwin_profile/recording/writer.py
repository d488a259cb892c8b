"""Writes one stream of a recording."""

import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from itwin_profile.common.log import Warn
from itwin_profile.recording import events, samples
from itwin_profile.recording.events import Event
from itwin_profile.recording.files import AppendBuffer, FileSource, FlushThread
from itwin_profile.recording.layout import PART_BYTES, RESCUE_PREFIX, StreamFiles, parts_of
from itwin_profile.recording.samples import read_last_interval
from itwin_profile.recording.tallies import RECORD

_END_WAIT_S = 0.2


class StreamWriter:
    """Appends events, rows, tallies and profiles. With `resume`, it continues the files of a writer that died."""

    def __init__(self, files: StreamFiles, warn: Warn, resume: bool = False) -> None:
        self.files = files
        self._warn = warn
        self.events = AppendBuffer(files.events, _keep_whole_lines(files.events) if resume else 0)
        self.samples = AppendBuffer(files.samples, _keep_whole_intervals(files.samples) if resume else 0, PART_BYTES)
        self.tallies = AppendBuffer(files.tallies, _keep_whole_tallies(files.tallies) if resume else 0, PART_BYTES)
        self._profile = AppendBuffer(files.profile, _keep_whole_lines(files.profile) if resume else 0)
        self._buffers = [self.events, self.samples, self.tallies, self._profile]
        self._flusher = FlushThread(self._buffers, self._report)

    def start(self, start: events.Start) -> None:
        for buffer in self._buffers:
            buffer.is_private = start.settings.private_recording
        if not self.events.size:
            self._append(self.events, events.encode(start.to_event()))

    def event(self, event: str, **content: Any) -> None:
        self.events_at_once([{"event": event, **content}])

    def events_at_once(self, several: Iterable[Event]) -> None:
        self._append(self.events, b"".join(map(events.encode, several)))

    def interval(self, rows: list[samples.Row]) -> None:
        header = b"" if self.samples.size else samples.HEADER
        self._append(self.samples, header + samples.ROW_FORMAT.pack_interval(rows))

    def tally_records(self, records: bytes) -> None:
        self._append(self.tallies, records)

    def profile(self, content: dict[str, Any]) -> None:
        self._append(self._profile, events.encode({"event": "profile", **content}))

    def end(self, outcome: str, elapsed_s: float) -> None:
        """A reader who sees the end must find all that came before it, so that gets a moment to reach the disk."""
        deadline = time.monotonic() + _END_WAIT_S
        while not all(buffer.is_written for buffer in self._buffers) and time.monotonic() < deadline:
            time.sleep(0.001)
        self.event("end", outcome=outcome, elapsed_s=elapsed_s)

    def close(self) -> StreamFiles:
        """Return where the stream is: in a temporary folder, if its own would not take it."""
        if not self._flusher.close():
            with suppress(OSError):
                return self._rescue()
        return self.files

    def _rescue(self) -> StreamFiles:
        job, rank = self.files.folder.parts[-2:]
        folder = Path(tempfile.mkdtemp(prefix=RESCUE_PREFIX), job, rank)
        folder.mkdir(parents=True)
        for buffer in self._buffers:
            (folder / buffer.path.name).write_bytes(buffer.read(0, buffer.size))
        return StreamFiles(folder, self.files.stream_id)

    def _append(self, buffer: AppendBuffer, data: bytes) -> None:
        buffer.append(data)
        self._flusher.wake()

    def _report(self, error: OSError) -> None:
        self._warn(
            f"cannot write the recording in {self.files.folder.parent.parent} ({error.strerror}); "
            "keeping it in memory, from where it still reaches the loggers"
        )


def record_end(files: StreamFiles, outcome: str) -> None:
    """End the stream of a sampler that was killed before it could."""
    if files.events.exists() and not events.read_last(files.events, "end") and _keep_whole_lines(files.events):
        elapsed_s = max((row.elapsed_s for row in read_last_interval(files.samples)[0]), default=0.0)
        with files.events.open("ab") as file:
            file.write(events.encode({"event": "end", "outcome": outcome, "elapsed_s": elapsed_s}))


def _keep_whole_intervals(path: Path) -> int:
    return _truncate(path, read_last_interval(path)[1])


def _keep_whole_tallies(path: Path) -> int:
    size = FileSource(path).size
    return _truncate(path, size - size % RECORD.size)


def _keep_whole_lines(path: Path) -> int:
    try:
        return _truncate(path, path.read_bytes().rfind(b"\n") + 1)
    except OSError:
        return 0


def _truncate(path: Path, size: int) -> int:
    left_bytes = size
    with suppress(OSError):
        for part in parts_of(path):
            kept_bytes = min(left_bytes, part.stat().st_size)
            os.truncate(part, kept_bytes)
            left_bytes -= kept_bytes
    return size
