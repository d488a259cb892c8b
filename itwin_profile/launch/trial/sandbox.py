"""Runs a command where it can change no file and reach no server. Where that cannot be assured, nothing runs.

`python sandbox.py OUTBOX [FOLDER ...] -- COMMAND` enters Linux namespaces of its own, with no network but loopback.
Every mount is read-only there, but for OUTBOX. Each FOLDER gets an overlay in memory, so writes to it seem to succeed.
"""

import ctypes
import fcntl
import os
import re
import signal
import socket
import stat
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

REFUSED = 125  # as `env` and `docker run` exit when they cannot start the command

# From the kernel's sched.h, mount.h, fcntl.h, sockios.h and prctl.h:
_NEW_MOUNT, _NEW_IPC, _NEW_USER, _NEW_PID, _NEW_NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_SET_DEATH_SIGNAL = 1
_MAX_OVERLAYS = 200

_libc = ctypes.CDLL(None, use_errno=True)


def main(arguments: list[str]) -> int:
    split = arguments.index("--")
    (outbox, *folders), command = arguments[:split], arguments[split + 1 :]
    try:
        _libc.prctl(_SET_DEATH_SIGNAL, int(signal.SIGKILL))
        sockets = _listening_sockets()
        _enter_namespaces()
        if child := os.fork():  # Only a child is in the new namespace of process ids. When it ends, all there do.
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256
        _libc.prctl(_SET_DEATH_SIGNAL, int(signal.SIGKILL))
        _isolate_files(outbox, folders, sockets)
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    except OSError as error:
        print(f"{error.filename or 'loopback'}: {error.strerror}", file=sys.stderr)
        return REFUSED
    return min(abs(subprocess.call(command)), REFUSED - 1)


def _check(result: int, what: str) -> None:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), what)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = os.fsencode(source), os.fsencode(target), kind.encode()
    _check(_libc.mount(*words, ctypes.c_ulong(flags), options.encode()), f"mounting {target}")


def _set_read_only(path: str, is_on: bool) -> None:
    """For all mounts from `path` down. It needs Linux 5.12."""
    change = struct.pack("4Q", _READ_ONLY * is_on, _READ_ONLY * (not is_on), 0, 0)
    call = _MOUNT_SETATTR, _AT_CWD, os.fsencode(path), _AT_RECURSIVE, change, ctypes.c_size_t(len(change))
    _check(_libc.syscall(*call), f"making {path} read-only")


def _enter_namespaces() -> None:
    """A user without privileges gets them in a user namespace, and the command loses them again."""
    kinds, user, group = _NEW_MOUNT | _NEW_IPC | _NEW_PID | _NEW_NET, os.getuid(), os.getgid()
    if _libc.unshare(kinds) < 0:
        _check(_libc.unshare(kinds | _NEW_USER), "making a user namespace")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)


def _listening_sockets() -> set[str]:
    """A read-only mount does not keep a client from a database's socket."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    return {line[line.index(" /") + 1 :] for line in lines if " /" in line}


def _mount_points() -> set[str]:
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    return {re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), line.split()[4]) for line in lines}


def _isolate_files(outbox: str, folders: list[str], sockets: set[str]) -> None:
    working_folder, mounts = os.getcwd(), _mount_points()
    _mount("", "/", flags=_RECURSIVE | _PRIVATE)
    _set_read_only("/", True)
    _mount("proc", "/proc", "proc")
    # All that the overlays are made of is opened first, since one of them may cover another's path.
    lowers = {folder: _opened(folder) for top in sorted(folders) for folder in _without_mounts(top, mounts)}
    real_outbox = _opened(outbox)
    _mount("tmpfs", layers := os.path.join(outbox, "layers"), "tmpfs")
    layers = _opened(layers)
    for number, (folder, lower) in enumerate(list(lowers.items())[:_MAX_OVERLAYS]):
        upper, work = f"{layers}/upper{number}", f"{layers}/work{number}"
        os.mkdir(upper)
        os.mkdir(work)
        os.chmod(upper, stat.S_IMODE(os.stat(lower).st_mode) | stat.S_IRWXU)
        with suppress(OSError):  # It then stays read-only.
            _mount("overlay", folder, "overlay", options=f"lowerdir={lower},upperdir={upper},workdir={work},userxattr")
    _mount(real_outbox, outbox, flags=_BIND | _RECURSIVE)
    _set_read_only(outbox, False)
    for path in filter(_is_socket, {*sockets, *mounts}):
        _mount(os.devnull, path, flags=_BIND)
    os.chdir(working_folder)


def _without_mounts(folder: str, mounts: set[str]) -> list[str]:
    """An overlay would hide the mounts below it, so a folder that has some is taken apart."""
    if not any(mount != folder and mount.startswith(os.path.join(folder, "")) for mount in mounts):
        return [folder]
    children = []
    with suppress(OSError):
        children = [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    return [
        part
        for child in children
        if not child.startswith(("/proc", "/sys", "/dev"))
        for part in _without_mounts(child, mounts)
    ]


def _opened(folder: str) -> str:
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _is_socket(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
