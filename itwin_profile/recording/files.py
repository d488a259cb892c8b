"""Append-only files whose writers never wait for the disk, and never see it fail."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from itwin_profile.common.threads import Lock, Thread, Wakeup
from itwin_profile.errors import RecordingError
from itwin_profile.recording.layout import make_job_folder, part_path, parts_of

# About two days of samples. Past it, new data is dropped until the disk takes writes again.
MAX_UNWRITTEN_BYTES = 32 << 20
_STALLED_AFTER_S = 2.0
_RETRY_S = 1.0
_RECENT_BYTES = 1 << 16
_NEVER_BYTES = 1 << 62


class ByteSource(Protocol):
    """A file, or a buffer in front of one, that can be read at any offset."""

    def read(self, offset: int, size: int) -> bytes: ...


class FileSource:
    """A file that another process writes, or wrote. The parts of one that has rolled over read as one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        with suppress(OSError):
            return sum(part.stat().st_size for part in parts_of(self.path))
        return 0

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        try:
            for part in parts_of(self.path):
                with part.open("rb") as file:
                    part_bytes = file.seek(0, os.SEEK_END)
                    file.seek(min(offset, part_bytes))
                    data += file.read(min(size - len(data), max(part_bytes - offset, 0)))
                offset = max(offset - part_bytes, 0)
            return data
        except (FileNotFoundError, NotADirectoryError):
            return b""
        except OSError as error:
            raise RecordingError(f"{self.path} cannot be read ({error.strerror})") from error


class AppendBuffer:
    """An append-only file with one writer. Bytes wait in memory until `flush`, on another thread, writes them."""

    def __init__(self, path: Path, written_bytes: int = 0, part_bytes: int = _NEVER_BYTES) -> None:
        self.path = path
        self.is_private = True
        self._part_bytes = part_bytes
        self._written_bytes = written_bytes
        self._unwritten = bytearray()
        self._unwritten_since = 0.0
        self._has_failed = False
        self._lock = Lock()
        # The newest written bytes, so that a reader who keeps up never touches a disk that may hang.
        self._recent = bytearray()
        self._kept_open: BinaryIO | None = None  # so that the file can be restored if someone deletes it

    @property
    def is_written(self) -> bool:
        return not self._unwritten

    @property
    def size(self) -> int:
        with self._lock:
            return self._written_bytes + len(self._unwritten)

    def append(self, data: bytes) -> None:
        with self._lock:
            if not self._unwritten:
                self._unwritten_since = time.monotonic()
            if len(self._unwritten) < MAX_UNWRITTEN_BYTES:
                self._unwritten += data

    def flush(self) -> None:
        while self._unwritten:
            part, offset = divmod(self._written_bytes, self._part_bytes)
            with self._lock:
                data = bytes(self._unwritten[: self._part_bytes - offset])
            try:
                self._write(part_path(self.path, part), offset, data)
            except OSError:
                self._has_failed = True
                raise
            with self._lock:
                del self._unwritten[: len(data)]
                self._recent += data
                del self._recent[:-_RECENT_BYTES]
                self._written_bytes += len(data)
                self._unwritten_since, self._has_failed = time.monotonic(), False

    def close(self) -> None:
        if self._kept_open is not None:
            self._kept_open.close()
            self._kept_open = None

    def _write(self, path: Path, offset: int, data: bytes) -> None:
        if offset == 0:  # A new part begins.
            self.close()
        if self._kept_open is None or not path.exists():
            self._create(path)
        # Closing after each write is what makes NFS show it to other machines.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], offset + done)
        finally:
            os.close(descriptor)

    def _create(self, path: Path) -> None:
        make_job_folder(path.parent.parent, self.is_private)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            if self._kept_open is not None:
                self._kept_open.seek(0)
                shutil.copyfileobj(self._kept_open, file)
        self.close()
        self._kept_open = path.open("rb")

    def read(self, offset: int, size: int) -> bytes:
        """Bytes reach the disk before a reader gets them, unless the disk fails or stalls."""
        with self._lock:
            recent_offset = self._written_bytes - len(self._recent)
            is_stuck = self._has_failed or time.monotonic() - self._unwritten_since > _STALLED_AFTER_S
            start = offset - recent_offset
            in_memory = bytes(self._recent[max(start, 0) : max(start + size, 0)])
            if is_stuck:
                start -= len(self._recent)
                in_memory += self._unwritten[max(start, 0) : max(start + size, 0)]
        if offset >= recent_offset:
            return in_memory
        wanted = min(size, recent_offset - offset)
        on_disk = FileSource(self.path).read(offset, wanted)
        return on_disk + in_memory if len(on_disk) == wanted else on_disk


class FlushThread:
    """The thread that flushes a stream's buffers, and tries again while the disk refuses."""

    def __init__(self, buffers: list[AppendBuffer], on_failure: Callable[[OSError], None]) -> None:
        self._buffers = buffers
        self._on_failure = on_failure
        self._wake = Wakeup()
        self._is_closing = False
        self._thread = Thread(self._run)

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> bool:
        """Make a last attempt, wait a bounded time for it, and say whether everything is on disk."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(_STALLED_AFTER_S + 0.1)
        return all(buffer.is_written for buffer in self._buffers)

    def _run(self) -> None:
        has_failed = is_last = False
        while not is_last:
            self._wake.wait_until(time.monotonic() + _RETRY_S if has_failed else None)
            is_last = self._is_closing
            for buffer in self._buffers:
                try:
                    buffer.flush()
                except OSError as error:
                    if not has_failed:
                        self._on_failure(error)
                    has_failed = True
        for buffer in self._buffers:
            buffer.close()
