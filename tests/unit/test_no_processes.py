"""The fixture that keeps this folder fast."""

import multiprocessing
import os
import subprocess

import pytest


@pytest.mark.parametrize(
    "start",
    [lambda: subprocess.run(["true"]), lambda: os.system("true"), lambda: multiprocessing.Process().start()],
    ids=["subprocess", "os", "multiprocessing"],
)
def test_a_unit_test_cannot_start_a_process(started_processes, start):
    with pytest.raises(pytest.fail.Exception, match="belongs in tests/integration"):
        start()
    started_processes.pop()
