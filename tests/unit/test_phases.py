"""`phase` and `step` in the training process."""

import time

from itwin_profile import phase, step
from itwin_profile.monitor.phases import MAX_PHASES, PhaseTracker


def test_marks_do_nothing_without_a_monitor_and_survive_misuse():
    early = phase("opened before the monitor")
    early.__enter__()
    step()
    book = PhaseTracker()
    book.open()
    first, second = phase("first"), phase("second")
    first.__enter__(), second.__enter__(), early.__exit__(), first.__exit__(), second.__exit__()
    for number in range(2 * MAX_PHASES):
        with phase(f"step {number}"):
            pass
    book.close()
    progress = book.collect(time.monotonic())
    assert (progress.steps, progress.running) == (0, [])
    assert progress.tallies["first",][0] == progress.tallies["first", "second"][0] == 1
    assert len(progress.tallies) == MAX_PHASES + 1
