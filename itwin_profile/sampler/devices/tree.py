"""The processes below a measured one, some of which may measure themselves."""

from contextlib import suppress

import psutil

from itwin_profile.common.launch import measured_pids


def is_in_tree(pid: int, root_pid: int, launch_key: str | None = None) -> bool:
    """With a `launch_key`, a process below the root that measures itself is left out, with its children."""
    line = _ancestry(pid)
    if root_pid not in line:
        return False
    return not (launch_key and measured_pids(launch_key).intersection(line[: line.index(root_pid)]))


def has_measured_descendants(root_pid: int, launch_key: str | None) -> bool:
    others = measured_pids(launch_key) - {root_pid} if launch_key else ()
    return any(root_pid in _ancestry(pid) for pid in others)


def _ancestry(pid: int) -> list[int]:
    with suppress(psutil.Error):  # In a container, the driver lists the host's ids.
        return [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
    return []
