"""Warnings for the user, and the debug log in which every error that we survive can be traced."""

import io
import logging
import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from itwin_profile.common.redaction import describe, redact
from itwin_profile.common.text import for_terminal

Warn = Callable[[str], None]
DEBUG_LOG_VARIABLE = "ITWIN_PROFILE_DEBUG_LOG"
_PREFIX = "itwin-profile: "

log = logging.getLogger("itwin_profile")
log.addHandler(logging.NullHandler())


def warn(message: str) -> None:
    """Print one line to stderr. Standard output belongs to the user's program."""
    log.debug("warning: %s", line := for_terminal(redact(message)))
    with suppress_and_log("cannot print a warning"):  # A closed or replaced stream must not reach training.
        _write(sys.stderr, f"{_PREFIX}{line}\n")


def _write(stream: TextIO, text: str) -> None:
    """A file's buffer is passed by. It would keep a line that the disk refuses, and Python would then exit with 120."""
    if type(stream) is io.TextIOWrapper and isinstance(stream.buffer, io.BufferedWriter | io.FileIO):
        os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
    else:
        stream.write(text)
        stream.flush()


def warn_wrapped(message: str) -> None:
    """Print sentences, broken at the terminal's width. In a log file they stay on one line, for `grep`."""
    room = 0
    with suppress(OSError, ValueError, AttributeError):  # It is no terminal.
        room = os.get_terminal_size(sys.stderr.fileno()).columns - len(_PREFIX)
    for line in (
        textwrap.wrap(message, room, subsequent_indent="  ", break_on_hyphens=False) if room > 20 else [message]
    ):
        warn(line)


class WarnOnce:
    """Passes each distinct warning on a single time."""

    def __init__(self, warn: Warn = warn) -> None:
        self._warn = warn
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            self._warn(message)


warn_once = WarnOnce()


def log_error(what: str, error: BaseException) -> None:
    """Put an error that we survive into the debug log, with its traceback and without secrets."""
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s\n%s", what, redact("".join(traceback.format_exception(error)).rstrip()))


@contextmanager
def suppress_and_log(what: str) -> Iterator[None]:
    """A border to code that is not ours, whose failure costs the user nothing."""
    try:
        yield
    except Exception as error:
        log_error(what, error)


@contextmanager
def suppress_and_warn(consequence: str, warn: Warn = warn_once) -> Iterator[None]:
    """A border that keeps a failure away from training, and tells the user what is lost."""
    try:
        yield
    except Exception as error:
        log_error(consequence, error)
        warn(f"{consequence} ({describe(error)}); training goes on")


def _open_debug_log(path: str) -> None:
    try:
        handler = logging.FileHandler(os.path.expanduser(path), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        warn(f"{DEBUG_LOG_VARIABLE}: cannot write {path} ({error.strerror})")
        return
    os.environ[DEBUG_LOG_VARIABLE] = handler.baseFilename  # Our other processes may start in another folder.
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(processName)s %(threadName)s: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False


if os.environ.get(DEBUG_LOG_VARIABLE):
    _open_debug_log(os.environ[DEBUG_LOG_VARIABLE])
