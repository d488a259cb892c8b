import multiprocessing.process
import os
import subprocess

import pytest

_STARTERS = [
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    *[(os, name) for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "system")],
]


@pytest.fixture(autouse=True)
def started_processes(monkeypatch):
    """Fails a test that tries to start a process, even if the refusal is caught or is on another thread."""
    attempts = []

    def refuse(*arguments, **options):
        attempts.append([each for each in arguments if not isinstance(each, subprocess.Popen)])
        pytest.fail("a test that starts a process belongs in tests/integration")

    for owner, name in _STARTERS:
        monkeypatch.setattr(owner, name, refuse)
    yield attempts
    assert not attempts, "a test that starts a process belongs in tests/integration"
