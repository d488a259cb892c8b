"""Tells whether a process that the driver lists belongs to a tree that is measured from outside."""

from contextlib import suppress

import psutil

from itwin_profile.recording.claims import measured_pids
from itwin_profile.sampler.protocol import ProcessTree


def is_in_tree(pid: int, tree: ProcessTree) -> bool:
    """Under `run`, a process that measures itself is left out, with its children."""
    with suppress(psutil.Error):  # In a container, the driver lists the host's ids.
        line = [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
        return tree.pid in line and not (tree.claims_folder and measured_pids(tree.claims_folder).intersection(line))
    return False
