"""Keeps our helper processes out of a program's wait for any child, which would otherwise never end.

`os.wait` and its kin are wrapped for as long as a helper runs.
"""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from itwin_profile import hooks
from itwin_profile.common.threads import RLock

_WAITS = ("wait", "wait3", "wait4", "waitpid")
_lock = RLock()
_helpers: set[int] = set()
_wrappers: dict[str, Any] = {}


def hide_child(pid: int) -> None:
    with _lock:
        _helpers.add(pid)
        for name in () if _wrappers or "waits" in hooks.disabled else _WAITS:
            _wrappers[name] = _without_helpers(getattr(os, name), takes_pid=name in ("wait4", "waitpid"))
            setattr(os, name, _wrappers[name])


def forget_child(pid: int) -> None:
    with _lock:
        _helpers.discard(pid)
        while _wrappers and not _helpers:
            name, wrapper = _wrappers.popitem()
            if getattr(os, name) is wrapper:  # Else the program has put its own there since.
                setattr(os, name, wrapper.__wrapped__)


def _without_helpers(wait: Callable[..., Any], takes_pid: bool) -> Callable[..., Any]:
    @functools.wraps(wait)
    def wait_for_others(*args: Any, **kwargs: Any) -> Any:
        wanted = next(iter(args), kwargs.get("pid", 1)) if takes_pid else -1
        if not isinstance(wanted, int) or wanted > 0:
            return wait(*args, **kwargs)
        while True:
            if _helpers and _children(wanted) <= _helpers:
                raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
            if (result := wait(*args, **kwargs))[0] not in _helpers:
                return result

    return wait_for_others


def _children(wanted: int) -> set[int]:
    """As `waitpid` takes the number: -1 for all, 0 for this process's group, and else the group's id negated."""
    import psutil

    found = set()
    for child in psutil.Process().children():
        with suppress(ProcessLookupError):
            if wanted == -1 or os.getpgid(child.pid) == (-wanted or os.getpgrp()):
                found.add(child.pid)
    return found


def _forget_after_fork() -> None:
    global _lock
    _lock = RLock()
    _helpers.clear()
    forget_child(0)


os.register_at_fork(after_in_child=_forget_after_fork)
