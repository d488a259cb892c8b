"""Names that the processes of one user share on one machine, with no file and no server."""

import errno
import hashlib
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_held: list[socket.socket] = []


@contextmanager
def machine_lock(name: str) -> Iterator[None]:
    """Wait until no other process of this machine holds `name`."""
    with socket.socket(socket.AF_UNIX) as lock:
        while not _bind(lock, digest(name)):
            time.sleep(0.05)
        yield


def hold_on_machine(name: str) -> bool:
    """Hold `name` for as long as this process lives. False if another has it."""
    _held.append(lock := socket.socket(socket.AF_UNIX))
    return _bind(lock, digest(name))


def announce_on_machine(topic: str, word: str) -> socket.socket:
    """Until the result is closed, `announced` gives the word to every process of this user and machine."""
    _bind(notice := socket.socket(socket.AF_UNIX), f"{digest(topic)}-{word}")
    return notice


def announced(topic: str) -> list[str]:
    with suppress(OSError):
        return re.findall(rf"@{_socket_name(digest(topic))}-(\S+)", Path("/proc/net/unix").read_text(errors="replace"))
    return []


def _bind(unix_socket: socket.socket, name: str) -> bool:
    """False if the name is taken. An abstract socket leaves no file, even if its process is killed."""
    try:
        unix_socket.bind(f"\0{_socket_name(name)}")
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


def _socket_name(name: str) -> str:
    return f"itwin-profile-{os.getuid()}-{name}"


def digest(*parts: str) -> str:
    """A short name for some texts, the same in every process."""
    return hashlib.blake2b(os.fsencode("\0".join(parts)), digest_size=6).hexdigest()
