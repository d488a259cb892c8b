"""Append-only files whose writers never wait for the disk, and never see it fail."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Protocol

from itwin_profile.common.threads import Lock, Thread, Wakeup
from itwin_profile.errors import RecordingError

# About two days of samples. Past it, new data is dropped until the disk takes writes again.
MAX_UNWRITTEN_BYTES = 32 << 20
_STALLED_AFTER_S = 2.0
_RETRY_S = 1.0


class ByteSource(Protocol):
    """A file, or a buffer in front of one, that can be read at any offset."""

    def read(self, offset: int, size: int) -> bytes: ...


class FileSource:
    """A file that another process writes, or wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except (FileNotFoundError, NotADirectoryError):
            return b""
        except OSError as error:
            raise RecordingError(f"{self.path} cannot be read ({error.strerror})") from error


class AppendBuffer:
    """An append-only file with one writer. Bytes wait in memory until `flush`, on another thread, writes them."""

    def __init__(self, path: Path, written_bytes: int = 0) -> None:
        self.path = path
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
        with self._lock:
            data = bytes(self._unwritten)
        if not data:
            return
        try:
            if self._kept_open is None or not self.path.exists():
                self._create()
            # Closing after each write is what makes NFS show it to other machines.
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                done = 0
                while done < len(data):
                    done += os.pwrite(descriptor, data[done:], self._written_bytes + done)
            finally:
                os.close(descriptor)
        except OSError:
            self._has_failed = True
            raise
        with self._lock:
            del self._unwritten[: len(data)]
            self._recent += data
            del self._recent[: -(1 << 16)]
            self._written_bytes += len(data)
            self._unwritten_since, self._has_failed = time.monotonic(), False

    def close(self) -> None:
        if self._kept_open is not None:
            self._kept_open.close()

    def _create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            if self._kept_open is not None:
                self._kept_open.seek(0)
                shutil.copyfileobj(self._kept_open, file)
        self.close()
        self._kept_open = self.path.open("rb")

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
