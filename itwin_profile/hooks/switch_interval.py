"""Gets the interpreter lock at a chosen moment, so that a stack sample is of that moment.

A thread that wants the lock waits up to 5 ms for it. If the training thread calls torch meanwhile, it lets go there.
Short runs of plain Python would thus count for the torch call that follows them.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from itwin_profile import hooks
from itwin_profile.common.threads import sleep

_PROMPT_INTERVAL_S = 5e-5
_LEAD_S = 0.006  # which is longer than the usual wait for the lock
_usual_interval_s: list[float] = []  # while ours is in its place


@contextmanager
def on_time(woken_for: float) -> Iterator[None]:
    """Runs its body just after the `time.monotonic()` instant `woken_for`, wherever the other threads are by then."""
    if is_first := not _usual_interval_s and "switch_interval" not in hooks.disabled:
        _usual_interval_s.append(sys.getswitchinterval())
        sys.setswitchinterval(_PROMPT_INTERVAL_S)
    try:
        sleep(max(woken_for + _LEAD_S - time.monotonic(), 0))
        yield
    finally:
        if is_first:
            _restore()


def _restore() -> None:
    for interval_s in _usual_interval_s[:1]:
        if abs(sys.getswitchinterval() - _PROMPT_INTERVAL_S) < 2e-6:  # Else the script has set its own meanwhile.
            sys.setswitchinterval(interval_s + 1e-9)  # It is cut to whole microseconds.
    _usual_interval_s.clear()


os.register_at_fork(after_in_child=_restore)
