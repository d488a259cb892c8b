"""Helpers for the scripts that tests run."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path


def tell(**values):
    """Report to the test, which reads them from `Process.told`."""
    sys.stdout.write(f"TOLD {json.dumps(values)}\n")
    sys.stdout.flush()


def note_training(rank):
    """Call it in each turn of a loop. The test learns from it when this process trained, even if it is killed."""
    with Path(os.environ["ITWIN_TEST_LAB"], f"trained-{rank}-{os.getpid()}").open("a") as file:
        file.write(f"{time.time()}\n")


def wait_for_file(name):
    """Keep "training" until the test makes this file."""
    while not Path(name).exists():
        time.sleep(0.02)


def meet(ranks):
    """Wait until that many processes are here."""
    Path(f"arrived-{os.getpid()}").touch()
    while len(list(Path().glob("arrived-*"))) < ranks:
        time.sleep(0.02)


@contextmanager
def truth(*boards):
    """Tell the boards' true energy over the block, and its length."""
    start = time.monotonic()
    try:
        yield
    finally:
        end = time.monotonic()
        tell(true_J=sum(board.joules_at(end) - board.joules_at(start) for board in boards), true_s=end - start)


def bursts(board, seconds):
    """Work and pauses of uneven lengths, beginning and ending with work."""
    end, lengths = time.monotonic() + seconds, [0.31, 0.17, 0.53, 0.29, 0.11, 0.43]
    while True:
        lengths.append(lengths.pop(0))
        board.work(lengths[0])
        if time.monotonic() >= end:
            return
        time.sleep(lengths[2])
