"""Paths that stay right when the working directory changes or is gone, and the path of our own command."""

import functools
import os
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from itwin_profile.common.ranks import is_ray_worker
from itwin_profile.errors import ConfigError

_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs|lustre|gpfs|beegfs|cifs|smb|ceph|panfs|wekafs|glusterfs|afs|dvs|pvfs|fuse\.(?!fuse-overlayfs)"
)


def absolute_path(path: str | os.PathLike[str]) -> str:
    """If the working directory has been deleted, a relative path goes below the temporary folder."""
    expanded = os.path.expanduser(os.path.expandvars(path))
    if is_ray_worker() and "/artifacts/" in os.getcwd():  # Ray has moved into a folder where nobody would look.
        expanded = os.path.join(os.environ.get("TUNE_ORIG_WORKING_DIR") or _raylet_folder(), expanded)
    try:
        return os.path.abspath(expanded)
    except FileNotFoundError:
        return os.path.normpath(os.path.join(tempfile.gettempdir(), f"itwin-profile-{os.getuid()}", expanded))


def checked_path(name: str, path: object) -> str:
    """`absolute_path` for what a user has typed for the key `name`. It refuses what nobody means as a folder's name."""
    if isinstance(path, bool) or not isinstance(path, str | int | os.PathLike):
        raise ConfigError(f"{name} must be a path, not {path!r}")
    text = os.path.expanduser(os.path.expandvars(path if isinstance(path, os.PathLike) else str(path)))
    unset = re.match(r".*?(\$\{?\w+\}?)[^/]*", text)
    if text.lower() in ("none", "null"):
        raise ConfigError(f"{name} is the text {text!r}. Leave it out, or write ./{text} for a folder of that name.")
    if re.match(r"[A-Za-z]:[^/]|\\\\|\.+\\|~\\", text) or re.search(r"[\0-\x1f]", text):
        raise ConfigError(f"{name} is {text!r}, which is a path of Windows or has control characters. Use / in it.")
    if text.startswith("~"):
        raise ConfigError(f"{name} begins with {text.partition('/')[0]}, which is no user's home. Did you mean ~/?")
    if unset and not os.path.exists(unset[0]):
        raise ConfigError(f"{name} has the variable {unset[1]}, which is not set")
    return absolute_path(text)


def _raylet_folder() -> str:
    """Where Ray was started on this node: with a local cluster, the script's working directory."""
    with suppress(OSError):
        return os.readlink(f"/proc/{os.getppid()}/cwd")
    return os.path.expanduser("~")


def mount_of(path: str) -> Any:
    """psutil's entry for the file system that holds `path`, or None."""
    import psutil

    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)


@functools.cache
def is_on_network_file_system(path: str) -> bool:
    mount = mount_of(path)
    return mount is not None and bool(_NETWORK_FILE_SYSTEM.match(mount.fstype))


def own_command(*words: object) -> str:
    """A command of ours as the user can type it, also where the environment has not been activated."""
    script = os.path.join(os.path.dirname(sys.executable), "itwin-profile")
    program = [script] if os.path.exists(script) else [sys.executable, "-m", "itwin_profile"]
    return shlex.join([*(["itwin-profile"] if shutil.which("itwin-profile") else program), *map(str, words)])
