"""The few lines that the user sees while a job runs."""

import sys
from collections.abc import Callable
from contextlib import suppress

from itwin_profile.redaction import redact

Notify = Callable[[str], None]


def say(message: str) -> None:
    """Print one line to stderr. Standard output belongs to the user's program."""
    with suppress(Exception):  # A closed or replaced stream must not reach training.
        sys.stderr.write(f"itwin-profile: {redact(message)}\n")
        sys.stderr.flush()


class Once:
    """Passes each distinct message on a single time."""

    def __init__(self, notify: Notify = say) -> None:
        self._notify = notify
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._notify(message)
