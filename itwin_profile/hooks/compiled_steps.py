"""Notices the steps of a compiled optimiser, with no graph break and no guard.

A hook's Python code is traced once and not run again, but the compiler replays an assignment to an attribute after each
run of its graph. That assignment releases the object that was there, whose finalizer counts the step.
"""

import atexit
import sys
from collections.abc import Callable
from typing import Any


class _Holder:
    """Holds a `_Tripwire`, and for a moment the optimiser that has replaced it."""

    slot: Any = None
    on_step: Callable[[Any], None]


class _Tripwire:
    """Gets `_release` as its finalizer."""


_holder = _Holder()


def follow(on_step: Callable[[Any], None]) -> None:
    _holder.on_step = on_step


def note(optimizer: Any) -> None:
    """Call this while the compiler traces."""
    _holder.slot = optimizer
    _set_tripwire()  # Only now, since the compiler keeps alive what it has seen in the slot.


def _set_tripwire() -> None:
    if not hasattr(_Tripwire, "__del__"):  # It runs inside the compiled call, and must not be compiled itself.
        _Tripwire.__del__ = sys.modules["torch"].compiler.disable(_release)  # type: ignore[attr-defined]
        atexit.register(delattr, _Tripwire, "__del__")  # It cannot run once torch's modules are torn down.
    _holder.slot = _Tripwire()


# As `torch.compiler.assume_constant_result` does, which would import the compiler: it is called once, while tracing.
_set_tripwire._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _release(tripwire: _Tripwire) -> None:
    if not isinstance(optimizer := _holder.slot, _Tripwire):
        _holder.slot = _Tripwire()
        _holder.on_step(optimizer)
