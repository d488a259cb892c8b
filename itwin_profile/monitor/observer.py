"""Gathers what only the trainer can know of itself: its steps and phases, its stack, its GPUs and its MLflow runs."""

import math
import sys
import time
from collections import deque
from dataclasses import replace
from typing import Any

from itwin_profile import hooks
from itwin_profile.common.cores import cores_of_rank
from itwin_profile.common.log import Warn, suppress_and_log
from itwin_profile.common.ranks import Rank, process_group
from itwin_profile.common.threads import can_read_stacks
from itwin_profile.hooks import cuda_graphs
from itwin_profile.hooks.garbage_collection import CollectionTimer
from itwin_profile.hooks.stack_dumps import DumpAddress
from itwin_profile.monitor import auto_steps
from itwin_profile.monitor.checkpoints import follow_checkpoints
from itwin_profile.monitor.collectives import read_collectives
from itwin_profile.monitor.computation import ComputationWatch
from itwin_profile.monitor.failures import describe_failure
from itwin_profile.monitor.gpu_timer import GPUTimer
from itwin_profile.monitor.loader_workers import WorkerSamples
from itwin_profile.monitor.phases import PhaseTracker
from itwin_profile.monitor.stack_sampler import StackSampler
from itwin_profile.monitor.torch_devices import TorchDevices
from itwin_profile.monitor.training_stack import TrainingStack
from itwin_profile.recording.events import CALL
from itwin_profile.recording.lines import TELLING_FUNCTIONS
from itwin_profile.sampler.protocol import EPOCH, Mark, RunEdge, Snapshot, Span, Update
from itwin_profile.settings import Settings

_MAX_UNSENT = 10_000  # marks or edges in one second
_MAX_RECENT_EPOCHS = 2000


class TrainerObserver:
    """The training thread starts and stops it. The supervisor's thread takes its samples and its updates."""

    def __init__(self, settings: Settings, rank: Rank, subject: str, training_thread: int) -> None:
        self._settings, self._rank, self._subject = settings, rank, subject
        self._training_thread = training_thread
        self.training_since: float | None = None
        self.torch_devices = TorchDevices()
        self._phases = PhaseTracker()
        self._stack = TrainingStack(training_thread, lambda: self._phases.stepping_thread)
        self._collections = CollectionTimer()
        self._workers = WorkerSamples()
        self._computation = ComputationWatch(cores_of_rank(rank))
        self._phases.on_first_step = self._computation.note_step
        self._marks: deque[Mark] = deque(maxlen=_MAX_UNSENT)
        self._run_edges: deque[RunEdge] = deque(maxlen=_MAX_UNSENT)
        self._recent_epochs: deque[Span] = deque(maxlen=_MAX_RECENT_EPOCHS)
        self.is_snapshot_wanted = False
        self.dump_address: DumpAddress | None = None
        self.failure: dict[str, Any] | None = None  # as `describe_failure` gives it

    # On the training thread

    def install(self, warn: Warn) -> None:
        """Before the sampler starts."""
        hooks.disabled.update(self._settings.disabled_hooks)
        if self._settings.cuda_events and "cuda_graphs" not in hooks.disabled:  # An event could spoil a capture.
            cuda_graphs.install()
            self._phases.timer = GPUTimer(self._training_thread)
        if self._settings.idle_causes and not can_read_stacks():
            warn("this Python has no interpreter lock, so stacks cannot be sampled and idle time gets no cause")
        self._phases.open()
        if self._settings.idle_causes:
            self._workers.open()
            self._phases.worker_address = self._workers.address
        follow_checkpoints()
        if self._settings.auto_steps:
            auto_steps.install()
            self._phases.auto_steps = auto_steps.TrainingLoop(self._phases, self._rank)

    def begin(self, at: float) -> None:
        self.stacks = StackSampler(self._stack, at, self._collections, self._note_sample)
        if self._settings.idle_causes:
            self._collections.start()

    def mark(self) -> float:
        """Have the sampler cut the sensors and close its tallies now. Returns that instant."""
        now = time.monotonic()
        self._marks.append(Mark(now, self._phases.totals(now)))
        return now

    def add_run_edge(self, edge: RunEdge) -> None:
        self._run_edges.append(edge)

    def end(self, outcome: str) -> float:
        """Returns the instant at which the call ended."""
        if self._phases.timer is not None:
            self._phases.timer.close()
        ended_at = time.monotonic()
        if outcome == "raised" and self.failure is None:
            self.failure = describe_failure(sys.exc_info()[1] or getattr(sys, "last_value", None))
        self._phases.close()
        self._computation.close()
        self._collections.stop()
        return ended_at

    # On the supervisor's thread

    @property
    def sample_due(self) -> float:
        return self.stacks.due if self._settings.idle_causes else math.inf

    def update(self, now: float) -> Update:
        update = self.bare_update(now)
        record = update.progress.record
        record.functions = sorted(TELLING_FUNCTIONS & self._stack.seen_functions)
        record.computation = self._computation.collect(now, update.progress.steps)
        if record.computation and not record.computation.has_hidden_work:
            record.precision = record.precision or record.computation.precision
        marks = []
        while self._marks and self._marks[0].at <= now:
            marks.append(self._marks.popleft())
        return update._replace(
            stack_samples=[sample for sample in self.stacks.take() if sample.at <= now],
            snapshot=self._snapshot() if self.is_snapshot_wanted else None,
            torch_memory_MiB=self.torch_devices.memory_MiB(),
            dump_address=self.dump_address,
            training_thread=self._phases.stepping_thread or self._training_thread,
            torch_devices=self.torch_devices.look(),
            visibility=self.torch_devices.visibility,
            marks=marks,
            run_edges=[self._run_edges.popleft() for _ in range(len(self._run_edges))],
            sources={**self._stack.take_sources(), **self._workers.receive()},
            worker_lines=dict(self._workers.seconds),
            has_unmeasured_ranks=self._has_unmeasured_ranks(),
            has_spawned_ranks=self._subject == CALL and self._stack.has_seen_spawn,
        )

    def bare_update(self, now: float) -> Update:
        """The steps and phases alone, which is all that is asked for after a failure of our own."""
        progress = self._phases.collect(now)
        self._recent_epochs.extend(span for span in progress.ended if span.path[-1] == EPOCH)
        return Update(
            now,
            progress,
            [],
            None,
            [],
            training_since=self.training_since,
            failure=self.failure if self._phases.is_closed else None,
        )

    def with_recent_epochs(self, update: Update) -> Update:
        """For a new sampler. The one that died may not have recorded the last epochs."""
        others = [span for span in update.progress.ended if span.path[-1] != EPOCH]
        ended = sorted([*self._recent_epochs, *others], key=lambda span: span.end)
        return update._replace(progress=replace(update.progress, ended=ended))

    def close(self) -> None:
        self._workers.close()

    def _note_sample(self, seconds: float) -> None:
        self._computation.add_sample(self._stack.evaluation, seconds, self._phases.counter.steps)

    def _snapshot(self) -> Snapshot:
        self.is_snapshot_wanted = False
        own, *others = self._stack.describe()
        return Snapshot(own, others, self._stack.awaits_work(), self._workers.recent_lines(), read_collectives())

    def _has_unmeasured_ranks(self) -> bool:
        """Below `run`, every rank measures itself."""
        if self._subject == CALL:
            with suppress_and_log("torch does not tell its process group"):
                return self._stack.has_seen_spawn or (process_group() or (0, 0))[1] > self._rank.world_size
        return False
