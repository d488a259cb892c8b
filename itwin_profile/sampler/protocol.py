"""What the trainer and its sampler tell each other, and the stop flag. Instants are those of `time.monotonic()`."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing import get_context
from multiprocessing.managers import BaseManager, Value, ValueProxy  # type: ignore[attr-defined]
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from itwin_profile.backends.selection import TorchDevice
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.hooks.stack_dumps import DumpAddress
from itwin_profile.recording.endings import Collectives
from itwin_profile.recording.events import CALL
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.recording.steps import LongStep, StepMark, StepRecord
from itwin_profile.settings import Settings

if TYPE_CHECKING:
    from itwin_profile.loggers.entries import Entry
    from itwin_profile.loggers.mlflow.target import MLflowTarget

PhasePath = tuple[str, ...]
EPOCH = "epoch"  # the name of the phase that is also logged each time
COLLECTOR = "on_collect"


class Span(NamedTuple):
    """A time in which a phase was open on at least one thread, and the progress that was made in it."""

    path: PhasePath
    occurrence: int  # from 0
    start: float
    end: float
    steps: int
    samples: int
    tokens: int


@dataclass
class Progress:
    """The trainer's steps and phases so far, and the spans that have ended since its last update."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    last_step_at: float = 0.0
    tallies: dict[PhasePath, tuple[int, float]] = field(default_factory=dict)  # count, seconds
    ended: list[Span] = field(default_factory=list)
    running: list[Span] = field(default_factory=list)
    first_steps: list[StepMark] = field(default_factory=list)
    steady_end: StepMark | None = None  # its last step so far, dated by the GPU where CUDA events tell
    batches: int = 0
    last_save: tuple[float, int] | None = None  # of a checkpoint: its instant, and the steps until then
    long_step: LongStep | None = None  # the longest since the last update
    step_sizes: list[tuple[float, float]] = field(default_factory=list)  # as `StepTimer.sizes` gives them
    record: StepRecord = field(default_factory=StepRecord)


class StackSample(NamedTuple):
    """Where the training thread was, for the `seconds` before `at`."""

    at: float
    seconds: float
    site: CodeLocation


class Snapshot(NamedTuple):
    """Where a trainer that stands still is. Each stack has its outermost frame first."""

    stack: list[str]
    other_stacks: list[list[str]]
    awaits_work: bool = False  # as a notebook's kernel or a pool's worker does between two tasks
    worker_lines: Sequence[str] = ()
    collectives: Collectives | None = None


# From the trainer


class Begin(NamedTuple):
    """Training begins."""

    at: float
    unix_time: float


class SamplerConfig(NamedTuple):
    """What one sampler measures, and where it records."""

    settings: Settings
    rank: Rank
    job: JobIdentity
    call_id: str
    trainer_pid: int
    strategy: str
    resumes: Begin | None = None  # set for a sampler that replaces a dead one
    ended_at: float | None = None  # set for one that only closes the recording of a call that is over
    read_gpus: bool = True
    tree: int | None = None  # the process that is measured from outside, with all below it, in place of the trainer
    subject: str = CALL
    launch_key: str | None = None  # of the `run` above
    launcher_pid: int | None = None  # the nearest measured script above
    visibility: Mapping[str, str] | None = None  # at the call's start, so that a new sampler numbers the GPUs alike

    @property
    def measured_pid(self) -> int:
        return self.tree or self.trainer_pid


class Attach(NamedTuple):
    """Start delivering to one more destination: a logger (maybe pickled), or None, the trainer."""

    name: str
    destination: Any
    delivered: tuple[int, int] = (0, 0)


class Track(NamedTuple):
    """Deliver the call to this place in MLflow, in place of any earlier one; or with None, to none."""

    target: "MLflowTarget | None"


class Variables(NamedTuple):
    """The trainer has changed variables with which trackers are reached. None unsets one."""

    values: Mapping[str, str | None]


class RunEdge(NamedTuple):
    """The script has opened or closed one of its own MLflow runs."""

    run_id: str
    tracking_uri: str
    experiment_id: str | None
    at: float
    is_open: bool
    thread: int


class Mark(NamedTuple):
    """An instant and the progress until then, such as the start or the end of a monitor inside the measured one."""

    at: float
    progress: Progress


class Update(NamedTuple):
    """The trainer's news, about once a second."""

    at: float
    progress: Progress
    stack_samples: list[StackSample]
    snapshot: Snapshot | None  # if the last heartbeat asked for one
    torch_devices: list[TorchDevice]
    outcome: str | None = None  # "returned" or "raised", in the last update
    marks: Sequence[Mark] = ()
    run_edges: Sequence[RunEdge] = ()
    sources: Mapping[str, str] = {}  # the text of each line that is new
    worker_lines: Mapping[str, float] = {}  # the seconds that DataLoader workers have spent at each line
    visibility: Mapping[str, str] | None = None  # the variables that choose the visible GPUs, as the trainer has them
    training_since: float | None = None  # for a process below `run`: when it first showed that it trains
    has_unmeasured_ranks: bool = False
    has_spawned_ranks: bool = False  # whether it has been seen to wait for ranks that it started
    failure: Mapping[str, Any] | None = None  # as `describe_failure` gives it
    torch_memory_MiB: tuple[float, float] | None = None  # the most that was allocated, and what is reserved
    dump_address: DumpAddress | None = None
    training_thread: int | None = None
    hands_over: bool = False  # in the last update: the trainer does not wait, and the sampler finalizes the job


# From the sampler


class Ready(NamedTuple):
    """The sampler has its first reading."""

    stop_flag_address: str


class Heartbeat(NamedTuple):
    """The answer to an `Update`."""

    driver_silent_s: float
    has_last_update: bool = False
    wants_dense_samples: bool = False  # of the stack
    wants_snapshot: bool = False


class Notice(NamedTuple):
    """A warning for the user."""

    text: str


class Delivered(NamedTuple):
    """A logger's new position, from which a restarted sampler goes on."""

    name: str
    position: tuple[int, int]


class Relayed(NamedTuple):
    """An entry for a logger that stays in the trainer."""

    name: str
    entry: "Entry"


class Done(NamedTuple):
    """The recording is closed. `brief` is the closing line."""

    job_folder: Path
    brief: str
    undelivered: list[str]
    waits_for_next_call: bool = False  # for a new `SamplerConfig`


# The stop flag. Its Manager is served by a thread of the sampler, so it needs no process.


class StopFlag(Protocol):
    """A Manager's value, or a proxy of one."""

    value: Any


class _FlagManager(BaseManager):
    """A subclass, so that `register` does not change `BaseManager` for the user."""


def serve_stop_flag() -> tuple[StopFlag, str]:
    """In the sampler: the flag, and the address at which the trainer can set it."""
    flag = Value("b", False)
    _FlagManager.register("stop_flag", lambda: flag, ValueProxy)
    # An abstract socket needs no disk, and leaves no file behind a killed process.
    address = f"\0itwin-profile-{os.urandom(8).hex()}" if sys.platform == "linux" else None
    server = _FlagManager(address).get_server()
    threading.Thread(target=server.serve_forever, name="itwin-profile-manager", daemon=True).start()
    return flag, address or str(server.address)


def set_stop_flag(address: str) -> None:
    """In the trainer. The proxy is not kept: each forked DataLoader worker would call the sampler about it."""
    _FlagManager.register("stop_flag", proxytype=ValueProxy)
    # The default context would fix the program's start method. Nothing is started with this one.
    manager = _FlagManager(address, ctx=get_context("spawn"))
    manager.connect()
    manager.stop_flag().value = True  # type: ignore[attr-defined]
