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

from itwin_profile.common.ranks import is_ray_worker

_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs|lustre|gpfs|beegfs|cifs|smb|ceph|panfs|wekafs|glusterfs|afs|dvs|pvfs|fuse\.(?!fuse-overlayfs)"
)


def absolute_path(path: str | os.PathLike[str]) -> str:
    """If the working directory has been deleted, a relative path goes below the temporary folder."""
    expanded = os.path.expanduser(path)
    if is_ray_worker() and "/artifacts/" in os.getcwd():  # Ray has moved into a folder where nobody would look.
        expanded = os.path.join(os.environ.get("TUNE_ORIG_WORKING_DIR") or _raylet_folder(), expanded)
    try:
        return os.path.abspath(expanded)
    except FileNotFoundError:
        return os.path.normpath(os.path.join(tempfile.gettempdir(), f"itwin-profile-{os.getuid()}", expanded))


def _raylet_folder() -> str:
    """Where Ray was started on this node: with a local cluster, the script's working directory."""
    with suppress(OSError):
        return os.readlink(f"/proc/{os.getppid()}/cwd")
    return os.path.expanduser("~")


@functools.cache
def is_on_network_file_system(path: str) -> bool:
    import psutil

    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and bool(_NETWORK_FILE_SYSTEM.match(nearest.fstype))


def own_command(*words: object) -> str:
    """A command of ours as the user can type it, also where the environment has not been activated."""
    script = os.path.join(os.path.dirname(sys.executable), "itwin-profile")
    program = [script] if os.path.exists(script) else [sys.executable, "-m", "itwin_profile"]
    return shlex.join([*(["itwin-profile"] if shutil.which("itwin-profile") else program), *map(str, words)])
