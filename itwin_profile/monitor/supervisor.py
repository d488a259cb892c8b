"""The thread that starts the sampler's daemon process, keeps it informed, replaces it, and sets its stop flag.

The training thread only ever waits for this one, and only for a bounded time.
"""

import itertools
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from itwin_profile.common.log import Warn, log_error, suppress_and_log
from itwin_profile.common.processes import ConnectedProcess
from itwin_profile.common.ranks import JobIdentity, Rank, process_group
from itwin_profile.common.redaction import describe
from itwin_profile.common.threads import Event, Thread, Wakeup, can_read_stacks
from itwin_profile.loggers.entries import Entry
from itwin_profile.loggers.mlflow.client import credentials
from itwin_profile.monitor import auto_steps, cuda_graphs
from itwin_profile.monitor.garbage_collection import CollectionTimer
from itwin_profile.monitor.gpu_timer import GPUTimer
from itwin_profile.monitor.loader_workers import WorkerSamples
from itwin_profile.monitor.locations import describe_failure
from itwin_profile.monitor.phases import PhaseTracker
from itwin_profile.monitor.stack_sampler import StackSampler
from itwin_profile.monitor.torch_devices import TorchDevices
from itwin_profile.monitor.training_stack import TrainingStack
from itwin_profile.recording.layout import new_id
from itwin_profile.recording.warmup import next_tick
from itwin_profile.sampler.main import run_sampler
from itwin_profile.sampler.protocol import (
    EPOCH,
    Attach,
    Begin,
    Delivered,
    Done,
    GPUUse,
    Heartbeat,
    Mark,
    Notice,
    ProcessTree,
    Ready,
    Relayed,
    RunEdge,
    SamplerConfig,
    Span,
    Track,
    Update,
    set_stop_flag,
)
from itwin_profile.settings import DEMO_BACKEND, Settings

_FROZEN_AFTER_S = 8.0
_DRIVER_HUNG_AFTER_S = 30.0
_MAX_BACKOFF_S = 30.0
_STOP_MARGIN_S = 1.2  # beyond flush_timeout, for closing the recording
_HAND_OVER_S = 2.0
_BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE}


class SamplerHandle(ConnectedProcess):
    """One sampler process, and what it has told us."""

    def __init__(self, config: SamplerConfig) -> None:
        self.credentials = credentials()  # as it has them
        super().__init__("sampler", run_sampler, config)
        self.stop_flag_address: str | None = None
        self.unanswered_updates = 0
        self.driver_silent_s = 0.0
        self.has_last_update = False
        self.is_informed = config.resumes is None  # of the epochs that ended before it started


class Supervisor:
    """Keeps one sampler running for one measured call."""

    def __init__(
        self,
        settings: Settings,
        rank: Rank,
        strategy: str,
        identify: Callable[[], JobIdentity],
        warn: Warn,
        tree: ProcessTree | None = None,
    ) -> None:
        self._settings, self._rank, self._strategy, self._identify = settings, rank, strategy, identify
        self._warn, self._tree = warn, tree
        self.gpu_use = GPUUse.NONE
        self.config: SamplerConfig | None = None
        self.done: Done | None = None
        self._phases = PhaseTracker(settings.auto_steps)
        self._workers = WorkerSamples()
        self._collections = CollectionTimer()
        self._torch_devices = TorchDevices()
        self._attached: dict[str, Attach] = {}
        self._relays: dict[str, list[Callable[[Entry], None]]] = {}
        self._sampler: SamplerHandle | None = None
        self._sent: set[str] = set()
        self._track = self._sent_track = Track(None)
        self._run_edges: deque[RunEdge] = deque(maxlen=10_000)
        self._hands_over = False
        self._steps_sent = -1
        self._marks: deque[Mark] = deque(maxlen=10_000)
        self._mark_numbers = itertools.count()
        # A sampler that dies may not have recorded the last epochs. Its successor gets them again, and checks.
        self._recent_epochs: deque[Span] = deque(maxlen=2000)
        self._is_ready, self._has_begun, self._is_ending = Event(), Event(), Event()
        self._wake, self._is_abandoned = Wakeup(), False
        self._thread: Thread | None = None

    # On the training thread

    def start(self, training_thread: int) -> None:
        if self._settings.cuda_events and self._tree is None:
            cuda_graphs.install()
            self._phases.timer = GPUTimer(training_thread)
        if self._settings.idle_causes and not can_read_stacks():
            self._warn("this Python has no interpreter lock, so stacks cannot be sampled and idle time gets no cause")
        self._stack = TrainingStack(training_thread)
        self._phases.open()
        self._phases.worker_address = self._workers.address if self._settings.idle_causes else None
        if self._settings.auto_steps and self._tree is None:
            auto_steps.install()
        try:
            if self._settings.backend == DEMO_BACKEND and self._tree is None:
                from itwin_profile.monitor.demo_load import start_demo_load

                start_demo_load(training_thread, lambda: self._is_abandoned)
            self._thread = Thread(self._run)
            self._is_ready.wait(self._settings.start_timeout)
        finally:
            self.begin = Begin(time.monotonic(), time.time())
            self._stacks = StackSampler(self._stack, self.begin.at, self._collections)
            if self._settings.idle_causes:
                self._collections.start()
            self._has_begun.set()

    def attach(self, message: Attach, relay: Callable[[Entry], None] | None = None) -> None:
        if relay is not None:
            self._relays.setdefault(message.name, []).append(relay)
        self._attached[message.name] = message

    def detach(self, name: str, relay: Callable[[Entry], None]) -> None:
        self._relays[name] = [each for each in self._relays[name] if each != relay]

    def tell(self, message: Track | RunEdge) -> None:
        if isinstance(message, Track):
            self._track = message
            self._wake.set()  # The script may be killed at any moment.
        else:
            self._run_edges.append(message)

    def mark(self) -> Mark:
        """Have the sampler record the totals as they are now."""
        self._marks.append(mark := Mark(next(self._mark_numbers), time.monotonic(), self._phases.totals()))
        return mark

    def stop(self, outcome: str, hands_over: bool = False) -> None:
        """With `hands_over`, it returns once the recording is closed, and the sampler does the rest by itself."""
        if self._phases.timer is not None:
            self._phases.timer.close()
        self._ended_at, self._outcome, self._hands_over = time.monotonic(), outcome, hands_over
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self._failure = describe_failure(error) if outcome == "raised" else None
        self._phases.close()
        self._collections.stop()
        self._is_ending.set()
        self._wake.set()
        try:
            if self._thread is not None:
                self._thread.join(_HAND_OVER_S if hands_over else self._settings.flush_timeout + _STOP_MARGIN_S)
        finally:
            self._is_abandoned = True
            if (sampler := self._sampler) is not None and not hands_over:
                sampler.end()

    # On the supervisor's thread

    def _run(self) -> None:
        # The sampler inherits this mask, so no signal can hit it while it starts.
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
        try:
            self.config = SamplerConfig(
                self._settings,
                self._rank,
                self._identify(),
                new_id(),
                os.getpid(),
                self._strategy,
                tree=self._tree,
                visibility=self._torch_devices.visibility,
            )
            self._launch_first(self.config)
            self._supervise(self.config._replace(resumes=self.begin))
            self._end_call(self.config, self._update(self._ended_at))
        except Exception as error:
            log_error("the supervisor failed", error)
            if not self._is_abandoned:
                self._warn(f"monitoring has stopped ({describe(error)}); training goes on")
            self._record_the_rest_as_unmeasured()
        finally:
            self._workers.close()
            if self._hands_over and self._sampler is not None:
                self._sampler.release()
            else:
                self._drop_sampler(grace_s=0.5 if self.done else 0.0)

    def _record_the_rest_as_unmeasured(self) -> None:
        """After a failure the recording still gets the call's whole length, so its coverage tells what was lost."""
        self._is_ready.set()
        if self._is_ending.is_set():
            return
        self._drop_sampler()
        while not self._is_ending.wait(1.0):
            self._phases.collect(time.monotonic())
        if self.config is not None:
            with suppress_and_log("cannot close the recording"):
                self._end_call(self.config, Update(self._ended_at, self._phases.collect(self._ended_at), [], [], []))

    def _launch_first(self, config: SamplerConfig) -> None:
        sampler = self._launch(config)
        with suppress(OSError, EOFError):  # It is replaced like one that dies later.
            while sampler.stop_flag_address is None and not self._has_begun.is_set():
                self._receive(sampler, 0.02)
        self._is_ready.set()
        self._has_begun.wait()
        with suppress(OSError, EOFError):
            sampler.send(self.begin)
            self._send_attachments(sampler)
            self._receive(sampler, 0.02)

    def _launch(self, config: SamplerConfig) -> SamplerHandle:
        if self._is_abandoned and not self._hands_over:
            raise TimeoutError("the call is over")
        self._sampler, self._sent, self._sent_track = SamplerHandle(config), set(), Track(None)
        return self._sampler

    def _supervise(self, replacement: SamplerConfig) -> None:
        interval_s, origin = self._settings.probing_interval, self.begin.at
        # In step with the intervals, so that the sampler knows an interval's phases when it writes it.
        period_s = interval_s / math.ceil(interval_s) if interval_s >= 1 else max(interval_s, 0.25)
        update_due, restart_due, backoff_s, launched_at = origin + min(period_s, 0.25), 0.0, 0.0, origin
        while True:
            due = min(update_due, self._stacks.due) if self._settings.idle_causes else update_due
            is_woken = self._wake.wait_until(min(due, time.monotonic() + 0.1) if self._relays else due)
            if self._is_ending.is_set():
                return
            if (is_woken or self._relays) and self._sampler is not None:
                with suppress(OSError, EOFError):  # The next exchange deals with it.
                    self._send_attachments(self._sampler)
                    self._receive(self._sampler, 0)
            if self._settings.idle_causes and time.monotonic() >= self._stacks.due:
                self._stacks.sample()
            if (now := time.monotonic()) < update_due:
                continue
            update_due = origin + next_tick(now - origin, period_s, self._settings.warmup_time)
            update = self._update(now)
            if self._sampler is None and now >= restart_due:
                self._launch(replacement)
                launched_at = now
            if self._sampler is not None and (fault := self._exchange(self._sampler, update, period_s)):
                self._warn(f"the sampler {fault}; restarting it, and training goes on")
                self._drop_sampler()
                is_recurring = now - launched_at < _MAX_BACKOFF_S + _DRIVER_HUNG_AFTER_S
                backoff_s = min(max(1.5 * backoff_s, 0.1), _MAX_BACKOFF_S) if is_recurring else 0.1
                restart_due = now + backoff_s

    def _exchange(self, sampler: SamplerHandle, update: Update, period_s: float) -> str | None:
        """Returns what is wrong with the sampler, if anything."""
        try:
            self._receive(sampler, 0)
            self._send_attachments(sampler)
            self._send_update(sampler, update)
        except (OSError, EOFError):
            return "died"
        # Counted in updates, not read off the clock: a job that was suspended has lost none.
        sampler.unanswered_updates += 1
        if sampler.unanswered_updates * period_s > _FROZEN_AFTER_S * (1 if sampler.stop_flag_address else 8):
            return "does not answer"
        return "is stuck in the GPU driver" if sampler.driver_silent_s > _DRIVER_HUNG_AFTER_S else None

    def _end_call(self, config: SamplerConfig, last: Update) -> None:
        last = last._replace(outcome=self._outcome, hands_over=self._hands_over, failure=self._failure)
        if self._sampler is not None:
            with suppress(OSError, EOFError):
                return self._stop_sampler(self._sampler, last, timeout_s=max(self._settings.flush_timeout / 2, 1.0))
        self._drop_sampler()
        # Start a sampler only to close the recording. It skips the GPU driver, which may have crashed the previous one.
        closer = config._replace(resumes=self.begin, ended_at=self._ended_at, read_gpus=False)
        return self._stop_sampler(self._launch(closer), last, timeout_s=math.inf)

    def _stop_sampler(self, sampler: SamplerHandle, last: Update, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._send_attachments(sampler)
        self._send_update(sampler, last)
        while not (sampler.has_last_update and sampler.stop_flag_address):
            if time.monotonic() > deadline:
                raise TimeoutError("the sampler does not answer")
            self._receive(sampler, 0.1)
        with suppress_and_log("cannot set the stop flag"):  # The sampler then stops a moment later.
            set_stop_flag(sampler.stop_flag_address)
        while self.done is None:  # Ends at the latest when `stop` kills the sampler.
            self._receive(sampler, 0.1)

    def _update(self, now: float) -> Update:
        progress = self._phases.collect(now)
        self._recent_epochs.extend(span for span in progress.ended if span.path[-1] == EPOCH)
        is_still, self._steps_sent = progress.steps == self._steps_sent != 0, progress.steps
        stack = self._stack.describe() if is_still else []
        samples = [sample for sample in self._stacks.take() if sample.at <= now]
        marks = [self._marks.popleft() for _ in range(sum(mark.at <= now for mark in list(self._marks)))]
        edges = [self._run_edges.popleft() for _ in range(len(self._run_edges))]
        update = Update(now, progress, samples, stack, self._torch_devices.look(), marks=marks, run_edges=edges)
        sources = {**self._stack.take_sources(), **self._workers.receive()}
        return update._replace(
            has_unmeasured_ranks=self._has_unmeasured_ranks(),
            sources=sources,
            worker_lines=dict(self._workers.seconds),
            visibility=self._torch_devices.visibility,
        )

    def _has_unmeasured_ranks(self) -> bool:
        with suppress_and_log("torch does not tell its process group"):
            return self._stack.has_seen_spawn or (process_group() or (0, 0))[1] > self._rank.world_size
        return False

    def _send_update(self, sampler: SamplerHandle, update: Update) -> None:
        if not sampler.is_informed:
            others = [span for span in update.progress.ended if span.path[-1] != EPOCH]
            update = update._replace(progress=replace(update.progress, ended=[*self._recent_epochs, *others]))
            sampler.is_informed = True
        before, sampler.credentials = sampler.credentials, (now := credentials())
        changed = {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}
        sampler.send(update._replace(credentials=changed))

    def _send_attachments(self, sampler: SamplerHandle) -> None:
        if (track := self._track) != self._sent_track:
            sampler.send(track)
            self._sent_track = track
        for name in [name for name in list(self._attached) if name not in self._sent]:
            sampler.send(self._attached[name])
            self._sent.add(name)

    def _receive(self, sampler: SamplerHandle, timeout_s: float) -> None:
        while self.done is None and (message := sampler.receive(timeout_s)) is not None:
            timeout_s = 0
            if isinstance(message, Ready):
                sampler.stop_flag_address = message.stop_flag_address
            elif isinstance(message, Heartbeat):
                sampler.unanswered_updates = 0
                sampler.driver_silent_s, sampler.has_last_update, self._stacks.is_dense, gpu_use = message
                self.gpu_use = max(self.gpu_use, gpu_use)
            elif isinstance(message, Notice):
                self._warn(message.text)
            elif isinstance(message, Delivered):
                self._attached[message.name] = self._attached[message.name]._replace(delivered=message.position)
            elif isinstance(message, Relayed):
                for relay in self._relays[message.name]:
                    relay(message.entry)
            elif isinstance(message, Done):
                self.done, self.gpu_use = message, max(self.gpu_use, message.gpu_use)

    def _drop_sampler(self, grace_s: float = 0.0) -> None:
        if (sampler := self._sampler) is not None:
            sampler.close(grace_s)
            self._sampler = None
