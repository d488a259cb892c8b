"""Keeps our helper processes out of a program's wait for any child, which would otherwise never end."""

import errno
import functools
import os
from collections.abc import Callable
from typing import Any

_helpers: set[int] = set()
os.register_at_fork(after_in_child=_helpers.clear)


def hide_child(pid: int) -> None:
    _wrap_waits()
    _helpers.add(pid)


def forget_child(pid: int) -> None:
    _helpers.discard(pid)


@functools.cache
def _wrap_waits() -> None:
    for name in ("wait", "wait3", "wait4", "waitpid"):
        setattr(os, name, _without_helpers(getattr(os, name), takes_pid=name in ("wait4", "waitpid")))


def _without_helpers(wait: Callable[..., Any], takes_pid: bool) -> Callable[..., Any]:
    @functools.wraps(wait)
    def wait_for_others(*args: Any, **kwargs: Any) -> Any:
        if takes_pid and args[:1] not in ((-1,), (0,)):
            return wait(*args, **kwargs)
        while True:
            if _helpers and _children() <= _helpers:
                raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
            if (result := wait(*args, **kwargs))[0] not in _helpers:
                return result

    return wait_for_others


def _children() -> set[int]:
    import psutil

    return {child.pid for child in psutil.Process().children()}
