"""What an exception says of why a job died. Its message may hold secrets or data, so only numbers are kept."""

import errno
import os
import re
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.paths import mount_of
from itwin_profile.common.source_lines import is_users_file, source_of
from itwin_profile.common.text import encodable
from itwin_profile.monitor.frames import Frame, users_frame
from itwin_profile.recording import endings

_MAX_CAUSES = 10
_MAX_MESSAGE_LENGTH = 20_000
_FULL_DISK_BYTES = 16 << 20
# The first kind counts whose pattern is in the type or the message of the error, or of one that caused it.
_KINDS = {
    endings.GPU_OUT_OF_MEMORY: re.compile(
        r"(CUDA|HIP|XPU)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory"
    ),
    endings.HOST_OUT_OF_MEMORY: re.compile(r"^(_Array)?MemoryError|DefaultCPUAllocator: (can't allocate|not enough)"),
    endings.GPU_FAULT: re.compile(r"uncorrectable (ECC|NVLink) error|GPU is lost|fallen off the bus"),
    endings.DISK_FULL: re.compile(r"No space left on device|Disk quota exceeded|out of shared memory"),
}
_FAILED_WRITE = re.compile(r"PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+")  # which gives no reason
_PEERS_FAULT = re.compile(
    r"^Dist(Backend|Network|Store)Error|Connection (closed|reset) by peer|Timed out waiting \d+ms|NCCL communicator"
)
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_SIZE = r"([\d.]+) (bytes|[KMG]iB)"
_MEMORY_FIGURES = {
    "asked": re.compile(rf"Tried to allocate {_SIZE}"),
    "capacity": re.compile(rf"total capac\w+ of {_SIZE}"),
    "free": re.compile(rf"of which {_SIZE} is free"),
    "allocated": re.compile(rf"{_SIZE} is allocated by PyTorch"),
    "cached": re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated"),
}
_MIB = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}
_WORKERS_FRAME = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)


def describe_failure(error: BaseException | None) -> dict[str, Any] | None:
    """As the `failure` event has it."""
    if error is None or error.__traceback__ is None:
        return None
    frames = [Frame.of(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
    frame = users_frame(frames)
    failure = {"error": type(error).__name__, "location": frame.location, "source": frame.source}
    with suppress_and_log("cannot read an exception"):  # Its `__str__` is the user's.
        texts = [f"{type(each).__name__}: {str(each)[:_MAX_MESSAGE_LENGTH]}" for each in _chain(error)]
        kind = _kind(error, texts)
        return {
            **failure,
            **_line_in_worker(texts[0]),
            "kind": kind,
            "full_disk": _full_disk(error) if kind == endings.DISK_FULL else None,
            "unix_time": time.time(),
            "is_from_peer": any(map(_PEERS_FAULT.search, texts)),
            "is_timeout": any(map(_TIMEOUT.search, texts)),
            "memory_MiB": _memory_MiB("\n".join(texts)),
            "killed_children": _killed_children(error),
        }
    return failure


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _kind(error: BaseException, texts: list[str]) -> str:
    if isinstance(error, KeyboardInterrupt):
        return endings.INTERRUPTED
    if any(getattr(each, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for each in _chain(error)):
        return endings.DISK_FULL
    if type(error).__name__ == "OutOfMemoryError" and type(error).__module__.startswith("torch"):
        return endings.GPU_OUT_OF_MEMORY
    if any(map(_FAILED_WRITE.search, texts)) and _full_disk(error):
        return endings.DISK_FULL
    return next((kind for kind, pattern in _KINDS.items() if any(map(pattern.search, texts))), endings.EXCEPTION)


def _full_disk(error: BaseException) -> str | None:
    """The mount point. An error names a file only if opening it failed, so the usual places are looked at too."""
    files = [name for each in _chain(error) if isinstance(name := getattr(each, "filename", None), str | Path)]
    for folder in [*(str(Path(file).parent) for file in files), ".", tempfile.gettempdir()]:
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _FULL_DISK_BYTES:  # A folder may have a quota of its own.
                mount = mount_of(folder)
                return encodable(mount.mountpoint) if mount else "/"
    return None


def _memory_MiB(text: str) -> dict[str, float]:
    figures = {name: pattern.search(text) for name, pattern in _MEMORY_FIGURES.items()}
    return {name: float(found[1]) * _MIB[found[2]] for name, found in figures.items() if found}


def _line_in_worker(text: str) -> dict[str, str]:
    """A DataLoader raises its worker's error anew, with that one's traceback as text."""
    _, is_workers, original = text.partition("in DataLoader worker process")
    lines = [(path, int(line)) for path, line in _WORKERS_FRAME.findall(original) if is_users_file(path)]
    if not (is_workers and lines and os.path.isfile(lines[-1][0])):
        return {}
    path, line = lines[-1]
    return {"location": f"{encodable(os.path.basename(path))}:{line}", "source": source_of(path, line)}


def _killed_children(error: Any) -> dict[str, str]:
    """The signal by process id, as torchrun and `mp.spawn` tell it."""
    exit_codes = {}
    if type(error).__name__ == "ChildFailedError":
        exit_codes = {failure.pid: failure.exitcode for failure in error.failures.values()}
    elif type(error).__name__ == "ProcessExitedException":
        exit_codes = {error.pid: error.exit_code}
    with suppress(ValueError):  # A real-time signal has no name.
        return {str(pid): signal.Signals(-code).name for pid, code in exit_codes.items() if code < 0}
    return {}
