import os
import shutil
import socket
from contextlib import suppress

import psutil
import pytest


def require_program(*names):
    """The path of the first of `names` that is installed. CI installs them all, so there a missing one fails."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
    return stop(f"needs the program {names[0]}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_tree(popen):
    """End a process that a test started, and its descendants."""
    with suppress(psutil.Error):
        for child in psutil.Process(popen.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    popen.kill()
    popen.wait()
