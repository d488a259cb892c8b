"""Notes when `torch.save` writes a file. Most saves are over before a stack sample could show them."""

import functools
import io
from time import monotonic
from typing import Any

from itwin_profile.hooks.library_calls import OPEN_CHECKPOINT, Function, wrap
from itwin_profile.monitor.phases import current_tracker


@functools.cache
def follow_checkpoints() -> None:
    wrap(OPEN_CHECKPOINT, _noting_save)


def _noting_save(open_writer: Function) -> Function:
    @functools.wraps(open_writer)
    def open_and_note(target: Any, *args: Any, **kwargs: Any) -> Any:
        writer = open_writer(target, *args, **kwargs)
        if (tracker := current_tracker()) is not None and not isinstance(target, io.BytesIO):
            tracker.last_save = (monotonic(), tracker.counter.steps)
        return writer

    return open_and_note
