"""Follows torch's CUDA graphs: whether one is being captured, and which optimisers a replay steps.

torch has no hook for either, so three methods of `CUDAGraph` are wrapped. They stay wrapped, and call no CUDA.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from itwin_profile.common.threads import RLock, thread_id
from itwin_profile.hooks.library_calls import BEGIN_CAPTURE, END_CAPTURE, REPLAY_GRAPH, Function, wrap

# No capture begins while this is held. A question to CUDA from any thread would spoil it (pytorch pull request 104487).
capture_lock = RLock()
_capturing_threads: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # by graph
_optimizers: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]" = weakref.WeakKeyDictionary()  # by graph
_step_listeners: list[Callable[[Any], None]] = []


@functools.cache
def install() -> None:
    wrap(BEGIN_CAPTURE, _noting_begin)
    wrap(END_CAPTURE, _noting_end)
    wrap(REPLAY_GRAPH, _counting_steps)


def on_replayed_step(listener: Callable[[Any], None]) -> None:
    """Call `listener` with the optimiser of each step that a replay makes."""
    _step_listeners.append(listener)
    install()


def is_capturing(cuda: Any) -> bool:
    """Whether any thread captures through torch, or native code captures this thread's stream."""
    return bool(_capturing_threads) or bool(cuda.is_current_stream_capturing())


def add_to_capture(optimizer: Any) -> bool:
    """Note an optimiser's step in the graph that this thread captures. False if there is none."""
    if not _capturing_threads:
        return False
    with capture_lock:
        for graph, thread in _capturing_threads.items():
            if thread == thread_id():
                _optimizers.setdefault(graph, []).append(weakref.ref(optimizer))
                return True
    return False


def _noting_begin(capture_begin: Function) -> Function:
    @functools.wraps(capture_begin)
    def note_and_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with capture_lock:
            result = capture_begin(graph, *args, **kwargs)
            _capturing_threads[graph] = thread_id()
            _optimizers.pop(graph, None)  # A graph can be reset, and captured anew.
        return result

    return note_and_begin


def _noting_end(capture_end: Function) -> Function:
    @functools.wraps(capture_end)
    def end_and_note(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return capture_end(graph, *args, **kwargs)
        finally:
            with capture_lock:
                _capturing_threads.pop(graph, None)

    return end_and_note


def _counting_steps(replay: Function) -> Function:
    @functools.wraps(replay)
    def replay_and_count(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = replay(graph, *args, **kwargs)
        for reference in _optimizers.get(graph, ()):
            if (optimizer := reference()) is not None:
                for listener in _step_listeners:
                    listener(optimizer)
        return result

    return replay_and_count
