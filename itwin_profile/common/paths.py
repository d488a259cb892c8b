"""Paths that stay right when the working directory changes or is gone, and the path of our own command."""

import os
import shlex
import shutil
import sys
import tempfile
from contextlib import suppress

from itwin_profile.common.ranks import is_ray_worker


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


def own_command(*words: object) -> str:
    """A command of ours as the user can type it, also where the environment has not been activated."""
    script = os.path.join(os.path.dirname(sys.executable), "itwin-profile")
    program = [script] if os.path.exists(script) else [sys.executable, "-m", "itwin_profile"]
    return shlex.join([*(["itwin-profile"] if shutil.which("itwin-profile") else program), *map(str, words)])
