"""The thread that starts the sampler's daemon process, keeps it informed, replaces it, and sets its stop flag.

The training thread only ever waits for this one, and only for a bounded time.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from itwin_profile.common.log import Warn, log_error, suppress_and_log
from itwin_profile.common.redaction import describe
from itwin_profile.common.threads import Event, Thread, Wakeup
from itwin_profile.hooks.stack_dumps import dumps_on_request
from itwin_profile.loggers.entries import Entry
from itwin_profile.monitor.observer import TrainerObserver
from itwin_profile.monitor.runs import ScriptRuns
from itwin_profile.monitor.sampler_handle import SamplerHandle
from itwin_profile.recording.warmup import next_tick
from itwin_profile.sampler.protocol import (
    Attach,
    Begin,
    Delivered,
    Done,
    Heartbeat,
    Notice,
    Ready,
    Relayed,
    SamplerConfig,
    Track,
    Update,
    set_stop_flag,
)
from itwin_profile.settings import Settings

_FROZEN_AFTER_S = 8.0
_STARTING_SLOWDOWN = 8  # A sampler that still imports, perhaps from a network disk, gets this many times as long.
_DRIVER_HUNG_AFTER_S = 30.0
_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 30.0
_RELAUNCH_PAUSE_S = 1.0  # after a sampler could not be started
_MIN_UPDATE_PERIOD_S = 0.25
_RELAY_PERIOD_S = 0.1  # for loggers that stay in the trainer
_STOP_MARGIN_S = 1.2  # beyond flush_timeout, for closing the recording
_HAND_OVER_S = 2.0


class Supervisor:
    """Keeps one sampler running for one measured call. `configure` may be slow, and is called on its thread."""

    def __init__(
        self,
        settings: Settings,
        configure: Callable[[], SamplerConfig],
        observer: TrainerObserver,
        runs: ScriptRuns,
        warn: Warn,
    ) -> None:
        self._settings, self._configure, self._warn = settings, configure, warn
        self._observer, self._runs = observer, runs
        self.config: SamplerConfig | None = None
        self.done: Done | None = None
        self.is_abandoned = self._hands_over = False
        self._attached: dict[str, Attach] = {}
        self._relays: dict[str, list[Callable[[Entry], None]]] = {}
        self._sampler: SamplerHandle | None = None
        self._is_ready, self._has_begun, self._is_ending = Event(), Event(), Event()
        self._wake = Wakeup()
        self._thread: Thread | None = None

    # On the training thread

    def start(self) -> None:
        """Returns once the sampler has its first reading, or after `start_timeout`."""
        try:
            self._thread = Thread(self._run)
            self._is_ready.wait(self._settings.start_timeout)
        finally:
            self.begin = Begin(time.monotonic(), time.time())
            self._observer.begin(self.begin.at)
            self._has_begun.set()

    def attach(self, message: Attach, relay: Callable[[Entry], None] | None = None) -> None:
        if relay is not None:
            self._relays.setdefault(message.name, []).append(relay)
        self._attached[message.name] = message

    def detach(self, name: str, relay: Callable[[Entry], None]) -> None:
        self._relays[name] = [each for each in self._relays[name] if each != relay]

    def wake(self) -> None:
        """Have news passed on at once, since the script may be killed at any moment."""
        self._wake.set()

    def stop(self, outcome: str, hands_over: bool = False) -> None:
        """With `hands_over`, it returns once the recording is closed, and the sampler does the rest by itself."""
        self._ended_at, self._outcome, self._hands_over = self._observer.end(outcome), outcome, hands_over
        self._is_ending.set()
        self._wake.set()
        try:
            if self._thread is not None:
                self._thread.join(_HAND_OVER_S if hands_over else self._settings.flush_timeout + _STOP_MARGIN_S)
        finally:
            self.is_abandoned = True
            if (sampler := self._sampler) is not None and not hands_over:
                sampler.end()

    # On the supervisor's thread

    def _run(self) -> None:
        try:
            self.config = self._configure()
            self._launch_first(self.config)
            with dumps_on_request() as self._observer.dump_address:
                self._supervise(self.config._replace(resumes=self.begin))
            self._end_call(self.config, self._observer.update(self._ended_at))
        except Exception as error:
            log_error("the supervisor failed", error)
            if not self.is_abandoned:
                self._warn(f"monitoring has stopped ({describe(error)}); training goes on")
            self._record_the_rest_as_unmeasured()
        finally:
            self._observer.close()
            if self._hands_over and self._sampler is not None:
                self._sampler.release()
            elif self.done and self.done.waits_for_next_call and self._sampler and not self.is_abandoned:
                sampler, self._sampler = self._sampler, None
                sampler.keep_for_next_call()
            else:
                self._drop_sampler(grace_s=0.5 if self.done else 0.0)

    def _record_the_rest_as_unmeasured(self) -> None:
        """After a failure the recording still gets the call's whole length, so its coverage tells what was lost."""
        self._is_ready.set()
        if self._is_ending.is_set():
            return
        self._drop_sampler()
        while not self._is_ending.wait(1.0):
            self._observer.bare_update(time.monotonic())
        if self.config is not None:
            with suppress_and_log("cannot close the recording"):
                self._end_call(self.config, self._observer.bare_update(self._ended_at))

    def _launch_first(self, config: SamplerConfig) -> None:
        if (sampler := self._try_to_launch(config)) is None:
            self._is_ready.set()
            self._has_begun.wait()
            return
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
        if self.is_abandoned and not self._hands_over:
            raise TimeoutError("the call is over")
        self._sampler = SamplerHandle.for_call(config)
        return self._sampler

    def _try_to_launch(self, config: SamplerConfig) -> SamplerHandle | None:
        """The machine may be out of processes, memory or descriptors for a moment."""
        try:
            return self._launch(config)
        except OSError as error:
            log_error("cannot start the sampler", error)
            self._warn(f"cannot start the sampler ({error.strerror}); trying again, and training goes on")
            return None

    def _supervise(self, replacement: SamplerConfig) -> None:
        interval_s, origin = self._settings.probing_interval, self.begin.at
        # In step with the intervals, so that the sampler knows an interval's phases when it writes it.
        period_s = interval_s / math.ceil(interval_s) if interval_s >= 1 else max(interval_s, _MIN_UPDATE_PERIOD_S)
        update_due, restart_due, backoff_s, launched_at = origin + _MIN_UPDATE_PERIOD_S, 0.0, 0.0, origin
        while self._sample_until(update_due):
            now = time.monotonic()
            update_due = origin + next_tick(now - origin, period_s, self._settings.warmup_time)
            update = self._observer.update(now)
            if self._sampler is None and now >= restart_due:
                self._try_to_launch(replacement)
                launched_at, restart_due = now, now + _RELAUNCH_PAUSE_S
            if self._sampler is not None and (fault := self._exchange(self._sampler, update, period_s)):
                self._warn(f"the sampler {fault}; restarting it, and training goes on")
                self._drop_sampler()
                is_recurring = now - launched_at < _MAX_BACKOFF_S + _DRIVER_HUNG_AFTER_S
                backoff_s = min(max(1.5 * backoff_s if is_recurring else 0.0, _FIRST_BACKOFF_S), _MAX_BACKOFF_S)
                restart_due = now + backoff_s

    def _sample_until(self, update_due: float) -> bool:
        """Sample the stack until the next update is due. False once the call has ended."""
        while True:
            due = min(update_due, self._observer.sample_due)
            is_woken = self._wake.wait_until(min(due, time.monotonic() + _RELAY_PERIOD_S) if self._relays else due)
            if self._is_ending.is_set():
                return False
            if (is_woken or self._relays) and self._sampler is not None:
                with suppress(OSError, EOFError):  # The next exchange deals with it.
                    self._send_attachments(self._sampler)
                    self._receive(self._sampler, 0)
            if time.monotonic() >= self._observer.sample_due:
                self._observer.stacks.sample()
            if time.monotonic() >= update_due:
                return True

    def _exchange(self, sampler: SamplerHandle, update: Update, period_s: float) -> str | None:
        """Returns what is wrong with the sampler, if anything."""
        try:
            self._receive(sampler, 0)
            self._runs.refresh_default()
            self._send_attachments(sampler)
            self._send_update(sampler, update)
        except (OSError, EOFError):
            return "died"
        # Counted in updates, not read off the clock: a job that was suspended has lost none.
        sampler.unanswered_updates += 1
        if sampler.unanswered_updates * period_s > _FROZEN_AFTER_S * (
            1 if sampler.stop_flag_address else _STARTING_SLOWDOWN
        ):
            return "does not answer"
        return "is stuck in the GPU driver" if sampler.driver_silent_s > _DRIVER_HUNG_AFTER_S else None

    def _end_call(self, config: SamplerConfig, last: Update) -> None:
        last = last._replace(outcome=self._outcome, hands_over=self._hands_over)
        self._runs.refresh_default()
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

    def _send_update(self, sampler: SamplerHandle, update: Update) -> None:
        if not sampler.is_informed:
            update, sampler.is_informed = self._observer.with_recent_epochs(update), True
        sampler.send(update)

    def _send_attachments(self, sampler: SamplerHandle) -> None:
        sampler.send_variables()
        track = Track(None if self._runs.is_withdrawn else self._runs.target)
        if track != sampler.track:
            sampler.send(track)
            sampler.track = track
        for name in [name for name in list(self._attached) if name not in sampler.attached]:
            sampler.send(self._attached[name])
            sampler.attached.add(name)

    def _receive(self, sampler: SamplerHandle, timeout_s: float) -> None:
        while self.done is None and (message := sampler.receive(timeout_s)) is not None:
            timeout_s = 0
            if isinstance(message, Ready):
                sampler.stop_flag_address = message.stop_flag_address
            elif isinstance(message, Heartbeat):
                sampler.unanswered_updates = 0
                sampler.driver_silent_s, sampler.has_last_update = message.driver_silent_s, message.has_last_update
                self._observer.stacks.is_dense = message.wants_dense_samples
                self._observer.is_snapshot_wanted = message.wants_snapshot
            elif isinstance(message, Notice):
                self._warn(message.text)
            elif isinstance(message, Delivered):
                self._attached[message.name] = self._attached[message.name]._replace(delivered=message.position)
            elif isinstance(message, Relayed):
                for relay in self._relays[message.name]:
                    relay(message.entry)
            elif isinstance(message, Done):
                self.done = message

    def _drop_sampler(self, grace_s: float = 0.0) -> None:
        if (sampler := self._sampler) is not None:
            sampler.close(grace_s)
            self._sampler = None
