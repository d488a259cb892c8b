"""What we do as a process exits, after the program's own exit handlers, threads and `multiprocessing` children."""

import enum
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from itwin_profile.common.log import suppress_and_warn


class ExitStage(enum.IntEnum):
    """The order of our actions."""

    END_SESSION = enum.auto()
    STOP_CALL = enum.auto()
    FINALIZE = enum.auto()
    AWAIT_SIGTERM = enum.auto()


_actions: dict[Callable[[], object], ExitStage] = {}
_registered_pid = 0


def at_exit(stage: ExitStage, action: Callable[[], object]) -> None:
    """An action that is given twice runs once. One may add others."""
    global _registered_pid
    _actions[action] = stage
    if _registered_pid != os.getpid():
        from multiprocessing.util import Finalize

        # Unlike atexit, this also runs in multiprocessing's children. Below 0, it runs after it has joined them.
        _registered_pid = os.getpid()
        Finalize(None, _run_actions, exitpriority=-10)


def cancel_at_exit(action: Callable[[], object]) -> None:
    _actions.pop(action, None)


def _run_actions() -> None:
    with suppress(KeyboardInterrupt):  # The recording has all that `sync` needs.
        while pending := _actions.copy():
            action = min(pending, key=pending.__getitem__)
            cancel_at_exit(action)
            with suppress_and_warn("the job's last steps failed"):
                action()
    _keep_interrupted_status()


def _keep_interrupted_status() -> None:
    """CPython ends by SIGINT if the last text that it ran raised KeyboardInterrupt, and our imports run such text."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


os.register_at_fork(after_in_child=_actions.clear)
