"""Follows torch's CUDA graphs: whether one is being captured, and which optimisers a replay steps.

torch has no hook for either, so three methods of `CUDAGraph` are wrapped. They stay wrapped, and call no CUDA.
"""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from itwin_profile.common.imports import after_import
from itwin_profile.common.threads import RLock, thread_id

# No capture begins while this is held. A question to CUDA from any thread would spoil it (pytorch pull request 104487).
capture_lock = RLock()
_capturing_threads: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # by graph
_optimizers: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]" = weakref.WeakKeyDictionary()  # by graph
_step_listeners: list[Callable[[Any], None]] = []


@functools.cache
def install() -> None:
    after_import("torch.cuda.graphs", _wrap_graphs)


def on_replayed_step(listener: Callable[[Any], None]) -> None:
    """Call `listener` with the optimiser of each step that a replay makes."""
    _step_listeners.append(listener)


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


def _wrap_graphs(graphs: ModuleType) -> None:
    graph_class = graphs.CUDAGraph
    capture_begin, capture_end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    @functools.wraps(capture_begin)
    def note_and_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with capture_lock:
            result = capture_begin(graph, *args, **kwargs)
            _capturing_threads[graph] = thread_id()
            _optimizers.pop(graph, None)  # A graph can be reset, and captured anew.
        return result

    @functools.wraps(capture_end)
    def end_and_note(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return capture_end(graph, *args, **kwargs)
        finally:
            with capture_lock:
                _capturing_threads.pop(graph, None)

    @functools.wraps(replay)
    def replay_and_count(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = replay(graph, *args, **kwargs)
        for reference in _optimizers.get(graph, ()):
            if (optimizer := reference()) is not None:
                for listener in _step_listeners:
                    listener(optimizer)
        return result

    graph_class.capture_begin = note_and_begin
    graph_class.capture_end = end_and_note
    graph_class.replay = replay_and_count
