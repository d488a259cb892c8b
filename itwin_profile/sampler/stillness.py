"""Notices when a process shows no sign of life, and records where it is. docs/endings.md has the rules."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from itwin_profile.common.source_lines import from_users_code, source_of, users_lines
from itwin_profile.common.units import mean
from itwin_profile.recording.endings import Stillness
from itwin_profile.recording.lines import BACKWARD, CHECKPOINTING, COMPILATION, DATA_LOADING, START_UP, CodeLocation
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import Progress, SamplerConfig, Snapshot, Update
from itwin_profile.sampler.stack_dumps import dump_stacks

if TYPE_CHECKING:
    from itwin_profile.backends.host import HostSource

# The limits, as multiples of `stall_timeout`. A lone GPU that spins has no ordinary reason, and gets 1.
_USUAL = 3
_SLOW_WORK = 8  # a start-up, a checkpoint, or a phase that has never ended
_BUSY_HOST = 40  # An endless loop looks like any long computation.
_OVER_EARLIER = 3  # A hang also lasts this many times as long as any earlier stillness.

_LOOK_PERIOD_S = 0.9
_MAX_READING_AGE_S = 5.0
_MIN_BUSY_SHARE = 0.05
_MIN_BUSY_CPU_PERCENT = 30
_MIN_IO_BYTES_PER_S = 50_000  # Our own messages, and a progress bar, are far less.
_LOCK_HELD_S = 2.5  # with no word from the trainer
_SPINNING_MARGIN = 1.15

IDLE, SPINNING, WORKING = "idle", "spinning", "working"


class StillnessDetector:
    """Any step, batch, new line, work of the GPU or traffic with a disk is a sign of life."""

    def __init__(
        self, config: SamplerConfig, origin: float, event_log: EventLog, source_of_line: Callable[[str], str | None]
    ) -> None:
        self._config, self._origin, self._event_log, self._source_of_line = config, origin, event_log, source_of_line
        self.stillness: Stillness | None = None  # once it has lasted for `stall_timeout`
        self.wants_snapshot = False
        self.site: CodeLocation | None = None  # of the last stack sample
        self._update: Update | None = None
        self._signs: tuple[int, ...] = ()
        self._longest_s = 0.0
        self._looked_at = origin
        self._sites: set[CodeLocation] = set()  # where it has been since then
        self._since = origin
        self._gpu: str | None = None
        self._io_bytes: int | None = None
        self._cpu_percents: list[float] = []

    def observe(self, update: Update) -> None:
        self._update, progress = update, update.progress
        signs = (progress.steps, progress.batches, sum(count for count, _ in progress.tallies.values()))
        sites = {sample.site for sample in update.stack_samples}
        self.site = update.stack_samples[-1].site if sites else self.site
        # A loop that polls goes round the same few lines. A host that moves at all beside a busy GPU feeds it.
        has_moved = len(sites | self._sites) > (1 if self._gpu == SPINNING else len(self._sites))
        if signs != self._signs or has_moved:
            known = self._sites if signs == self._signs and self._gpu != SPINNING else set()
            self.note_life(update.at)
            self._signs, self._sites = signs, known | sites
        elif update.snapshot is not None and self.wants_snapshot:
            self._record(update.snapshot, holds_lock=False)

    def look(self, now: float, host: "HostSource", cpu_percent: float | None, histories: list[DeviceHistory]) -> None:
        seconds = now - self._looked_at
        if seconds < _LOOK_PERIOD_S:
            return
        self._looked_at = now
        if self._update is None or self._config.tree or now - self._since < 2 * _LOOK_PERIOD_S:
            return
        io_bytes, io_before = host.io_bytes(), self._io_bytes
        self._io_bytes, self._gpu = io_bytes, _gpu_state(histories, now, seconds)
        self._cpu_percents.append(cpu_percent or 0.0)
        has_traffic = io_before is not None and io_bytes - io_before > _MIN_IO_BYTES_PER_S * seconds
        is_suspended = self._config.rank.world_size == 1 and host.is_trainer_stopped
        is_preparing = not self._update.progress.steps or self._cause in (COMPILATION, START_UP)
        if (
            self._gpu == WORKING
            or has_traffic
            or is_suspended
            or (is_preparing and self._is_computing(self._cpu_percents[-1:]))
        ):
            self.note_life(now)
        elif self.stillness is None and now - self._since >= self._config.settings.stall_timeout:
            self._ask_for_stacks(now, self._update)

    def note_life(self, at: float) -> None:
        if self.stillness is not None:
            self._longest_s = max(self._longest_s, at - self._since)
            self._event_log.event("still", **asdict(replace(self.stillness, end_s=at - self._origin)))
        self._since, self.stillness, self.wants_snapshot = at, None, False
        self._gpu, self._io_bytes, self._cpu_percents = None, None, []

    @property
    def _cause(self) -> str | None:
        return self.site.cause if self.site else None

    @property
    def _waits_for_ranks(self) -> bool:
        """Under NCCL its GPU spins. Under Gloo the host waits, in DDP inside the backward pass."""
        is_in_collective = self.site is not None and (self.site.activity == "collective" or self.site.cause == BACKWARD)
        return self._gpu == SPINNING or is_in_collective

    def _is_computing(self, cpu_percents: list[float]) -> bool:
        """A host that waits for its GPU or for other ranks spins too."""
        is_waiting = self._waits_for_ranks or (self.site is not None and self.site.activity == "gpu_wait")
        return mean(cpu_percents) >= _MIN_BUSY_CPU_PERCENT and not is_waiting

    def _ask_for_stacks(self, now: float, update: Update) -> None:
        self.wants_snapshot = True
        if now - update.at >= _LOCK_HELD_S:
            address, pid = update.dump_address, self._config.trainer_pid
            dump = dump_stacks(pid, address, update.training_thread) if address else None
            self._record(dump or Snapshot([], []), holds_lock=True)

    def _record(self, snapshot: Snapshot, holds_lock: bool) -> None:
        assert self._update is not None
        progress, self.wants_snapshot = self._update.progress, False
        is_launcher = (
            not progress.steps and self._config.rank.world_size == 1 and self.site and self.site.activity == "wait"
        )
        if snapshot.awaits_work or is_launcher:
            self.note_life(self._update.at)
            return
        if holds_lock:
            self.site = None  # The last sample is from before that call.
        location, source = self._line(snapshot)
        factor = self._limit_factor(progress, holds_lock)
        self.stillness = Stillness(
            start_s=self._since - self._origin,
            limit_s=max(factor * self._config.settings.stall_timeout, _OVER_EARLIER * self._longest_s),
            last_step=progress.steps,
            location=location,
            source=source,
            cause=self.site.cause if self.site and self.site.has_known_cause else None,
            waits_for_ranks=self._waits_for_ranks,
            gpu=self._gpu,
            holds_lock=holds_lock,
            is_patient=factor > _USUAL
            or self._longest_s * _OVER_EARLIER > _USUAL * self._config.settings.stall_timeout,
            stack=from_users_code(snapshot.stack),
            other_stacks=[stack for stack in map(from_users_code, snapshot.other_stacks) if stack],
            worker_lines=list(snapshot.worker_lines),
            collectives=snapshot.collectives,
        )
        self._event_log.event("still", **asdict(self.stillness))

    def _line(self, snapshot: Snapshot) -> tuple[str | None, str | None]:
        if self._cause == DATA_LOADING and snapshot.worker_lines:
            location = snapshot.worker_lines[0]
        elif self.site is not None:
            location = self.site.inside or self.site.location
        else:
            lines = users_lines(snapshot.stack)[-1:]
            return next(
                ((f"{os.path.basename(file)}:{line}", source_of(file, line)) for file, line in lines), (None, None)
            )
        return location, self._source_of_line(location)

    def _limit_factor(self, progress: Progress, holds_lock: bool) -> int:
        if self._is_computing(self._cpu_percents) and not holds_lock:
            return _BUSY_HOST
        if self._waits_for_ranks:
            is_alone = self._config.rank.world_size == 1 and self._gpu == SPINNING and progress.steps
            return 1 if is_alone and not _is_in_new_phase(progress) else _USUAL
        is_slow_work = not progress.steps or self._cause in (CHECKPOINTING, COMPILATION) or _is_in_new_phase(progress)
        return _SLOW_WORK if is_slow_work else _USUAL


def _is_in_new_phase(progress: Progress) -> bool:
    """Such as a first validation. Loading is a phase too, but has ended before."""
    return any(not span.steps and not progress.tallies.get(span.path, (0, 0.0))[0] for span in progress.running)


def _gpu_state(histories: list[DeviceHistory], now: float, seconds: float) -> str | None:
    """That of the busiest GPU, in its newest readings. None if no GPU has any."""
    states = set()
    for history in histories:
        with history.lock:
            end = history.utilization.settled_until
            share, powers = (
                history.utilization.busy_share(end - seconds, end),
                history.power.between(end - seconds, now),
            )
            levels = history.power.levels.idle_and_spinning_W(history.default_power_limit_W)
        if share is None or now - end > _MAX_READING_AGE_S:
            continue
        power_W = mean([point.power_W for point in powers]) if powers else math.inf
        is_spinning = levels and share > 1 - _MIN_BUSY_SHARE and power_W <= _SPINNING_MARGIN * levels[1]
        states.add(IDLE if share < _MIN_BUSY_SHARE else SPINNING if is_spinning else WORKING)
    return next((state for state in (WORKING, SPINNING, IDLE) if state in states), None)
