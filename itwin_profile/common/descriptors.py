"""Keeps the file descriptors that we hold in a user's process away from the program's own.

The program's files then get the numbers that they would get without us. If it closes all descriptors, ours are not
given out again, so we never use or close one of its files by mistake.
"""

import _socket
import fcntl
import itertools
import os
import resource

_TOP = 1024  # the usual limit. A higher number would make the kernel grow the process's table.
_RANGE = 128
_offsets = itertools.cycle(range(_RANGE - 16))  # In turn, so that we do not reuse a closed number of our own either.


def move_high(descriptor: int) -> int:
    """Returns its new number, or the old one where there is no room."""
    top = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _TOP)
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, top - _RANGE + next(_offsets))
    except OSError:
        return descriptor
    os.close(descriptor)
    return moved


def unix_socket(kind: int = _socket.SOCK_STREAM) -> _socket.socket:
    """One with a high number. It is the system's own, also where green threads have replaced `socket`'s."""
    return _socket.socket(_socket.AF_UNIX, kind, 0, move_high(_socket.socket(_socket.AF_UNIX, kind).detach()))
