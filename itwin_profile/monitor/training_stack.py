"""Reads the training thread's Python stack from inside its process, which needs no privileges."""

import random
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.source_lines import describe_frame
from itwin_profile.common.threads import Thread, stack_of, threads_in_python
from itwin_profile.monitor.frames import Frame
from itwin_profile.monitor.locations import classify, is_blocked
from itwin_profile.monitor.script_lines import evaluation_line
from itwin_profile.monitor.torch_devices import started_cuda
from itwin_profile.recording.lines import LOGGING, OTHER_THREAD, CodeLocation

_MAX_CACHED_STACKS = 5000
_MAX_DEPTH = 200  # A deeper stack is named by its inner frames.
_MAX_DESCRIBED_DEPTH = 40
_MAX_FOLLOWED_THREADS = 32  # Each costs a walk of its stack.
_ENGINE_CALLERS = {"_engine_run_backward", "backward", "grad"}  # The first is that of torch 2.3 and later.
_POOLS = ("concurrent.futures.", "multiprocessing.pool")
_FETCHES = {"torch.utils.data.dataloader:__next__"}
_TASK_LOOPS = {
    *("multiprocessing.pool:worker", "concurrent.futures.process:_process_worker", "ray._private.worker:main_loop"),
    *("bdb:trace_dispatch", "code:interact"),  # A person is at a prompt.
}
_PROCESSES = ("multiprocessing.", "subprocess")


class _Stack(NamedTuple):
    """A stack that has been named. Its frames are kept, so that the ids of their code objects stay theirs."""

    site: CodeLocation
    frames: list[Frame]
    is_blocked: bool = False
    evaluation: Frame | None = None

    def has_module(self, prefixes: tuple[str, ...]) -> bool:
        return any(frame.name.startswith(prefixes) for frame in self.frames)


class TrainingStack:
    """Names what training is doing, and keeps the text of the lines that it names.

    The training thread is the one that `stepping_thread` gives while that lives, and else the first.
    """

    def __init__(self, first_thread: int, stepping_thread: Callable[[], int | None] = lambda: None) -> None:
        self._first_thread, self._stepping_thread = first_thread, stepping_thread
        self.seen_functions: set[str] = set()  # of libraries, as `Frame.name` gives them
        self._new_sources: dict[str, str] = {}
        self._last: _Stack | None = None
        self._collecting_lines: dict[CodeLocation, str | None] = {}
        self._stacks: dict[tuple[int, ...], _Stack] = {}
        self._random = random.Random()  # Not the global one, whose sequence the user may have seeded.

    @property
    def has_seen_spawn(self) -> bool:
        """Whether the thread has waited for ranks that it started."""
        return "torch.multiprocessing.spawn:join" in self.seen_functions

    @property
    def evaluation(self) -> Frame | None:
        """The line of the evaluation in which the last sample was."""
        return self._last.evaluation if self._last else None

    def site(self) -> CodeLocation | None:
        """Where training is now. None if its thread has ended."""
        thread, frames = self._training_frames(_MAX_DEPTH)
        if not frames:
            return None
        stack = self._last = self._named(frames)
        is_own_wait = stack.is_blocked and (stack.site.activity == "wait" or stack.site.cause == LOGGING)
        if not is_own_wait or (awaited := self._awaited(stack, thread)) is None:
            return stack.site
        if awaited.site.activity == "host" and not awaited.site.has_known_cause:
            return CodeLocation("host", OTHER_THREAD, stack.site.location, awaited.site.location)
        return awaited.site

    def collecting_line(self) -> str | None:
        """The `gc.collect()` of the loop in which the last sample was. No sample can be taken during that call."""
        if (stack := self._last) is None:
            return None
        if stack.site not in self._collecting_lines:
            lines = (frame.in_same_loop("collect") for frame in stack.frames if frame.is_users)
            line = next((line for line in lines if line and "gc.collect(" in line.source), None)
            self._collecting_lines[stack.site] = line.location if line else None
            self._new_sources.update({line.location: line.source} if line else {})
        return self._collecting_lines[stack.site]

    def describe(self) -> list[list[str]]:
        """The training thread's stack, and then the program's other threads'. A line's text may hold a secret."""
        thread, frames = self._training_frames(_MAX_DESCRIBED_DEPTH)
        stacks = [frames, *(stack_of(other, _MAX_DESCRIBED_DEPTH) for other in self._other_threads(thread))]
        return [
            [
                describe_frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
                for frame in reversed(stack)
            ]
            for stack in stacks
        ]

    def awaits_work(self) -> bool:
        """Whether the training thread waits, and not for anything that the user's code has asked for."""
        if not (frames := self._training_frames(_MAX_DEPTH)[1]):
            return True
        stack = self._named(frames)
        names = {frame.name for frame in stack.frames[: _users_depth(stack)]}
        return bool(names & _TASK_LOOPS) or (stack.is_blocked and _users_depth(stack) is None and not names & _FETCHES)

    def take_sources(self) -> dict[str, str]:
        """The text of each line that has been seen since the last call."""
        sources, self._new_sources = self._new_sources, {}
        return sources

    def _training_frames(self, max_depth: int) -> tuple[int, list[FrameType]]:
        """Innermost first. On a GPU, autograd's own thread runs the backward pass, and continues the stack."""
        thread = self._stepping_thread() or self._first_thread
        if not (stack := stack_of(thread, max_depth)):
            thread, stack = self._first_thread, stack_of(self._first_thread, max_depth)
        if stack and _is_in_autograd_engine(stack[0]) and started_cuda():
            stack = _autograd_stack(thread, max_depth) + stack
        return thread, stack

    def _awaited(self, waiting: _Stack, thread: int) -> _Stack | None:
        """The thread that works meanwhile, unless that could be any of several which do different things."""
        stacks = [
            self._named(frames) for other in self._other_threads(thread) if (frames := stack_of(other, _MAX_DEPTH))
        ]
        working = [stack for stack in stacks if stack.site.activity != "wait" and _entry(stack) is not None]
        inner = _Stack(waiting.site, waiting.frames[: _users_depth(waiting)])
        if inner.has_module(_POOLS):
            working = [stack for stack in working if stack.has_module(_POOLS)]
        elif inner.has_module(_PROCESSES):
            return None
        elif _takes_from_queue(waiting):
            working = [stack for stack in working if _fills_queue(stack)]
        working = [stack for stack in working if stack.site.activity != "host"] or working
        return self._random.choice(working) if len({_entry(stack) for stack in working}) == 1 else None

    def _other_threads(self, thread: int) -> list[int]:
        return list(threads_in_python() - Thread.running - {thread})[:_MAX_FOLLOWED_THREADS]

    def _named(self, stack: list[FrameType]) -> _Stack:
        # Hashing a code object, or asking for its line, is slow.
        key = tuple([number for frame in stack for number in (id(frame.f_code), frame.f_lasti)])
        if key not in self._stacks:
            if len(self._stacks) >= _MAX_CACHED_STACKS:
                self._stacks.clear()
            self._stacks[key] = self._name([Frame.of(frame) for frame in stack])
        return self._stacks[key]

    def _name(self, frames: list[Frame]) -> _Stack:
        with suppress_and_log("cannot name a stack"):  # A module's own loader gives its source, and may raise.
            site = classify(frames)
            for frame in reversed(frames):
                self.seen_functions.add(frame.name)
                if frame.location in (site.location, site.inside):
                    self._new_sources[frame.location] = frame.source
            return _Stack(site, frames, is_blocked(frames), evaluation_line(frames))
        return _Stack(CodeLocation("host", "other code", ""), frames)


def _users_depth(stack: _Stack) -> int | None:
    return next((depth for depth, frame in enumerate(stack.frames) if frame.is_users), None)


def _entry(stack: _Stack) -> int | None:
    """Tells apart the functions of the user's with which threads were started."""
    return next((id(frame.code) for frame in reversed(stack.frames) if frame.is_users), None)


def _takes_from_queue(stack: _Stack) -> bool:
    is_in_c = any(call.function == "get" for call in stack.frames[0].calls)
    return is_in_c or any(frame.name == "queue:get" for frame in stack.frames)


def _fills_queue(stack: _Stack) -> bool:
    return any({"put", "put_nowait"} & set(frame.code.co_names) for frame in stack.frames)


def _is_in_autograd_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name in _ENGINE_CALLERS and Frame.of(frame).module.startswith("torch.autograd")


def _autograd_stack(training_thread: int, max_depth: int) -> list[FrameType]:
    """Python did not start autograd's threads, and they have a stack only while they run a hook or a function."""
    dummy = threading._DummyThread
    known = {thread.ident for thread in threading.enumerate() if not isinstance(thread, dummy)}
    for thread in threads_in_python() - known - Thread.running - {training_thread}:
        if stack := stack_of(thread, max_depth):
            return stack
    return []
