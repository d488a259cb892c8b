"""How a script has ended, which Python does not tell an exit handler."""

import functools
import opcode
import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, NoReturn

_last_request: tuple[object, FrameType] | None = None  # the status given to `sys.exit`, and the outermost frame


class Exit(NamedTuple):
    """An exit code, and its account in words."""

    code: int = 0
    account: str = ""

    @classmethod
    def of(cls, error: BaseException | None) -> "Exit":
        if error is None:
            return cls()
        if isinstance(error, SystemExit):
            code = error.code if isinstance(error.code, int) else int(error.code is not None)
            return cls(code, f"exited with {error.code!r}")
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return cls(code, "raised:\n" + "".join(traceback.format_exception(error)).rstrip())


def call_at_exit(action: Callable[[Exit], None]) -> None:
    from multiprocessing.util import Finalize  # Unlike atexit, this also runs in multiprocessing's children.

    _follow_sys_exit()
    Finalize(None, lambda: action(Exit.of(_ending_error())), exitpriority=25)  # Before the monitor's own.


def _ending_error() -> BaseException | None:
    if (error := sys.exc_info()[1] or getattr(sys, "last_value", None)) is not None or _last_request is None:
        return error
    status, frame = _last_request
    was_caught = opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
    return None if was_caught else SystemExit(status)


@functools.cache
def _follow_sys_exit() -> None:
    exit_ = sys.exit

    @functools.wraps(exit_)
    def note_and_exit(status: str | int | None = None, /) -> NoReturn:
        global _last_request
        *_, (outermost, _) = traceback.walk_stack(sys._getframe())
        if outermost.f_globals.get("__name__") in ("__main__", "runpy"):  # Else it ends only a thread.
            _last_request = (status, outermost)
        exit_(status)

    sys.exit = note_and_exit
