"""Reads the training thread's Python stack from inside its process, which needs no privileges."""

import threading
from types import FrameType

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.threads import Thread, stack_of, threads_in_python
from itwin_profile.monitor.locations import Frame, classify
from itwin_profile.monitor.torch_devices import started_cuda
from itwin_profile.recording.lines import CodeLocation

_MAX_CACHED_STACKS = 5000
_MAX_DEPTH = 200  # A deeper stack is named by its inner frames.
_MAX_DESCRIBED_DEPTH = 40
_ENGINE_CALLERS = {"_engine_run_backward", "backward", "grad"}  # The first is that of torch 2.3 and later.


class TrainingStack:
    """Names what one thread is doing, and keeps the text of the lines that it names."""

    def __init__(self, thread_id: int) -> None:
        self._thread_id = thread_id
        self.has_seen_spawn = False  # whether the thread has waited for ranks that it started
        self._new_sources: dict[str, str] = {}
        self._sites: dict[tuple[int, ...], tuple[CodeLocation, list[Frame]]] = {}

    def site(self) -> CodeLocation | None:
        """Where the thread is now. None if it has ended."""
        stack = self._frames(_MAX_DEPTH)
        if not stack:
            return None
        # Hashing a code object, or asking for its line, is slow.
        key = tuple([number for frame in stack for number in (id(frame.f_code), frame.f_lasti)])
        if key not in self._sites:
            if len(self._sites) >= _MAX_CACHED_STACKS:
                self._sites.clear()
            # The frames are kept so that the ids of their code objects stay theirs.
            frames = [Frame(frame.f_code, frame.f_lineno or 0) for frame in stack]
            self._sites[key] = (self._name(frames), frames)
        return self._sites[key][0]

    def describe(self) -> list[str]:
        """Outermost first. File names and functions only: a line's text may hold a secret."""
        frames = reversed(self._frames(_MAX_DESCRIBED_DEPTH))
        return [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in frames]

    def take_sources(self) -> dict[str, str]:
        """The text of each line that has been seen since the last call."""
        sources, self._new_sources = self._new_sources, {}
        return sources

    def _frames(self, max_depth: int) -> list[FrameType]:
        """Innermost first. On a GPU, autograd's own thread runs the backward pass, and continues the stack."""
        stack = stack_of(self._thread_id, max_depth)
        if stack and _is_in_autograd_engine(stack[0]) and started_cuda():
            return _autograd_stack(self._thread_id, max_depth) + stack
        return stack

    def _name(self, frames: list[Frame]) -> CodeLocation:
        site = CodeLocation("host", "other code", "")
        with suppress_and_log("cannot name a stack"):  # A module's own loader gives its source, and may raise.
            site = classify(frames)
            for frame in reversed(frames):
                self.has_seen_spawn |= frame.name.endswith("/torch/multiprocessing/spawn.py:join")
                if frame.location in (site.location, site.inside):
                    self._new_sources[frame.location] = frame.source
        return site


def _is_in_autograd_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name in _ENGINE_CALLERS and "/torch/autograd/" in frame.f_code.co_filename


def _autograd_stack(training_thread: int, max_depth: int) -> list[FrameType]:
    """Python did not start autograd's threads, and they have a stack only while they run a hook or a function."""
    dummy = threading._DummyThread
    known = {thread.ident for thread in threading.enumerate() if not isinstance(thread, dummy)}
    for thread in threads_in_python() - known - Thread.running - {training_thread}:
        if stack := stack_of(thread, max_depth):
            return stack
    return []
