"""How a script has ended, which Python does not tell an exit handler. `sys.exit` and `os._exit` are wrapped."""

import functools
import opcode
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NamedTuple, NoReturn

from itwin_profile import hooks

_LOOK_PERIOD_S = 0.1
_MAX_LOOKS = 600
_SCRIPT_FRAMES = {("__main__", "<module>"), ("runpy", "_run_module_as_main")}

_script_frame: FrameType | None = None  # the main thread's outermost one
_last_request: SystemExit | None = None


class Exit(NamedTuple):
    """An exit code, and the exception that gave it. The code is None for a `SystemExit` that we did not see."""

    code: int | None = 0
    error: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException | None) -> "Exit":
        if error is None:
            return cls()
        if isinstance(error, SystemExit):
            return cls(error.code % 256 if isinstance(error.code, int) else int(error.code is not None), error)
        return cls(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, error)

    @property
    def account(self) -> str:
        if isinstance(self.error, SystemExit):
            return f"exited with {self.error.code!r}"
        return "raised:\n" + "".join(traceback.format_exception(self.error)).rstrip()


def current_exit() -> Exit:
    """For an exit handler, after `follow_script`."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    is_child = sys.modules["multiprocessing"].parent_process() is not None  # It exits from inside its script.
    if error is not None or is_child or _script_frame is None or _has_returned(_script_frame):
        return Exit.of(error)
    return Exit.of(_last_request) if _last_request else Exit(None)


@functools.cache
def follow_script() -> None:
    """For a script that Python runs itself. It may not have begun yet."""
    from itwin_profile.common.threads import Thread, sleep, stack_of, thread_id

    def find_frame(main_thread: int) -> None:
        for _ in range(_MAX_LOOKS):
            if _script_frame is not None or any(map(_note_if_script, stack_of(main_thread)[-1:])):
                return
            sleep(_LOOK_PERIOD_S)

    if "exits" not in hooks.disabled:
        sys.exit = _noting_status(sys.exit)
        with suppress(RuntimeError):  # No thread can be started.
            Thread(functools.partial(find_frame, thread_id()))


@functools.cache
def before_os_exit(action: Callable[[Exit], None]) -> None:
    """`os._exit` runs no exit handler, and nothing else could tell it from a kill."""
    exit_now = os._exit

    @functools.wraps(exit_now)
    def tell_and_exit(status: int) -> NoReturn:
        try:
            action(Exit.of(SystemExit(status)))
        finally:
            exit_now(status)

    if "exits" not in hooks.disabled:
        os._exit = tell_and_exit


def _noting_status(exit_: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    @functools.wraps(exit_)
    def note_and_exit(status: str | int | None = None, /) -> NoReturn:
        global _last_request
        *_, (outermost, _) = traceback.walk_stack(sys._getframe())
        if _note_if_script(outermost):  # Else it ends only a thread.
            _last_request = SystemExit(status)
        exit_(status)

    return note_and_exit


def _note_if_script(outermost: FrameType) -> bool:
    global _script_frame
    is_script = (outermost.f_globals.get("__name__"), outermost.f_code.co_name) in _SCRIPT_FRAMES
    if is_script:
        _script_frame = outermost
    return is_script


def _has_returned(frame: FrameType) -> bool:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _forget_after_fork() -> None:
    global _script_frame, _last_request
    _script_frame = _last_request = None


os.register_at_fork(after_in_child=_forget_after_fork)
