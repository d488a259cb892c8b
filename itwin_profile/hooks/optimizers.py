"""The one hook that we give torch's optimisers. It tells of each step: eager, compiled, or replayed from a graph."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from itwin_profile import hooks
from itwin_profile.hooks import compiled_steps, cuda_graphs
from itwin_profile.hooks.imports import after_import

_MAX_NESTING = 8  # frames between the `step` of a subclass and that of its base
_listeners: list[Callable[[Any], None]] = []


def on_step(listener: Callable[[Any], None]) -> None:
    """Call `listener`, which must not raise, with the optimiser after each step."""
    if "optimizers" not in hooks.disabled:
        _listeners.append(listener)
        _install()


@functools.cache
def _install() -> None:
    compiled_steps.follow(_tell)
    cuda_graphs.on_replayed_step(_tell)
    after_import("torch.optim.optimizer", _register)


def _tell(optimizer: Any) -> None:
    for listener in _listeners:
        listener(optimizer)


def _register(optimizer_module: ModuleType) -> None:
    torch = sys.modules["torch"]

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if getattr(torch.compiler, "is_compiling", bool)():
            compiled_steps.note(optimizer)
        elif not _is_nested(sys._getframe(1)) and not cuda_graphs.add_to_capture(optimizer):
            _tell(optimizer)

    optimizer_module.register_optimizer_step_post_hook(after_step)


def _is_nested(caller: FrameType) -> bool:
    """Whether this `step` runs inside another, as that of a base class does. torch hooks both."""
    frame: FrameType | None = caller
    for _ in range(_MAX_NESTING):
        if frame is None or (frame := frame.f_back) is None:
            return False
        if frame.f_code is caller.f_code:
            return True
    return False
