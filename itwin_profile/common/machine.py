"""Names that the processes of one user share on one machine, with no file and no server.

Any user can take such a name, so one that another user holds counts as free.
"""

import _socket
import errno
import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from itwin_profile.common.descriptors import unix_socket

_LOOKS_AT_HOLDER = 4  # The name may pass from one of our processes to another while we look.
_held: list[_socket.socket] = []


@contextmanager
def machine_lock(name: str) -> Iterator[None]:
    """Wait until no other process of this machine holds `name`."""
    with closing(unix_socket()) as lock:
        while not _bind(lock, digest(name)):
            time.sleep(0.1)
        yield


def hold_on_machine(name: str) -> bool:
    """Hold `name` for as long as this process lives. False if another has it."""
    _held.append(lock := unix_socket())
    return _bind(lock, digest(name))


def announce_on_machine(topic: str, word: str) -> _socket.socket:
    """Until the result is closed, `announced` gives the word to every process of this user and machine."""
    _bind(notice := unix_socket(), f"{digest(topic)}-{word}")
    return notice


def announced(topic: str) -> list[str]:
    with suppress(OSError):
        return re.findall(
            rf"@{_socket_name(digest(topic))}-([0-9a-f-]+)\n", Path("/proc/net/unix").read_text(errors="replace")
        )
    return []


def is_own_announcement(topic: str, word: str) -> bool:
    return _is_held_by_this_user(f"{digest(topic)}-{word}")


def _bind(own: _socket.socket, name: str) -> bool:
    """False if the name is taken. An abstract socket leaves no file, even if its process is killed."""
    for _ in range(_LOOKS_AT_HOLDER):
        try:
            own.bind(f"\0{_socket_name(name)}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
            if _is_held_by_this_user(name):
                return False
        else:
            break
    return True


def _is_held_by_this_user(name: str) -> bool:
    import psutil

    with suppress(psutil.Error, OSError):
        holders = (
            found.pid for found in psutil.net_connections("unix") if str(found.laddr) == f"@{_socket_name(name)}"
        )
        return any(psutil.Process(pid).uids().real == os.getuid() for pid in holders if pid)
    return False


def _socket_name(name: str) -> str:
    return f"itwin-profile-{os.getuid()}-{name}"


def digest(*parts: str) -> str:
    """A short name for some texts, the same in every process."""
    return hashlib.blake2b(os.fsencode("\0".join(parts)), digest_size=6).hexdigest()
