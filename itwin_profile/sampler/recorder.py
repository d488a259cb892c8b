"""`Recorder`: one rank's measurement of one call, from the GPUs' histories and the trainer's news to the recording."""

import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from itwin_profile.common.log import Warn
from itwin_profile.common.redaction import redact
from itwin_profile.loggers.entries import Metrics, Tags
from itwin_profile.recording import events
from itwin_profile.recording.events import UNKNOWN_RANKS, Start, read_last
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.samples import Flag, read_last_interval
from itwin_profile.recording.warmup import EPSILON_S, next_tick
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.sampler.devices.device_set import DeviceSet, DriverDeviceSet
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.rows import RowMaker, interval_statistics, resume_points
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import Begin, Heartbeat, Mark, RunEdge, SamplerConfig, Update
from itwin_profile.sampler.totals.call import CallTotals
from itwin_profile.sampler.totals.idle import IdleTracker
from itwin_profile.sampler.totals.phases import PhaseTotals
from itwin_profile.sampler.totals.stalls import StallDetector
from itwin_profile.sampler.totals.steps import StepTotals
from itwin_profile.settings import DEMO_BACKEND

if TYPE_CHECKING:
    from itwin_profile.backends.host import HostReading, HostSource

_CHECK_PERIOD_S = 0.32  # for an interval whose readings are not all in
_PHASE_DELAY_S = 0.15  # A phase's energy needs the update after its end too.
_MAX_HOST_DELAY_S = 1.0
_SILENT_DRIVER_S = 3.0
_UNMEASURED_RANKS = "the script has ranks that this job lacks; start it with `itwin-profile run` to measure each"


class Recorder:
    """Writes a row for each GPU and interval, and the totals. Reading starts at once, and the call with `begin`."""

    def __init__(self, config: SamplerConfig, warn: Warn) -> None:
        self._config, self._settings = config, config.settings
        job_folder = Path(self._settings.savedir) / config.job.job_id
        files = StreamFiles(rank_folder(job_folder, config.rank.global_rank), config.call_id)
        resumed = config.resumes
        self._last_rows = read_last_interval(files.samples)[0] if resumed else []
        self._last_profile = (read_last(files.profile, "profile") if resumed else None) or {}
        self.writer = StreamWriter(files, warn, resume=resumed is not None)
        self.event_log = EventLog(self.writer, warn)
        self._host: HostSource | None = None
        resume = resume_points(self._last_rows, resumed.at) if resumed else {}
        self.devices = self._open_devices(resume)
        self._totals = CallTotals.resume(self._last_profile, files.samples) if resumed else CallTotals()
        self._unwritten: deque[tuple[float, HostReading]] = deque()  # intervals that have ended, by their end
        self._marks: deque[Mark] = deque()
        self._run_edges: deque[RunEdge] = deque()
        self._is_driver_silent = self._has_noted_ranks = False
        self.on_statistics: Callable[[Metrics], None] | None = None

    def begin(self, begin: Begin) -> Start:
        self.devices.begin(begin.at)
        from itwin_profile.backends.host import HostSource  # Only now: until here, training has been waiting.

        config, self._origin = self._config, begin.at
        self._host = HostSource(config.measured_pid, is_tree=bool(config.tree))
        start = Start(
            "measurement", config.job, config.rank, begin.unix_time, socket.gethostname(),
            config.trainer_pid, config.strategy, self._settings,
        )  # fmt: skip
        self.event_log.begin(start, begin.at)
        if config.tree and not config.resumes:
            self.event_log.incident(UNKNOWN_RANKS, "measured from outside, which shows neither ranks nor idle causes")
        self._rows = RowMaker(begin.at, self._last_rows)
        recorded = self.writer.events.read(0, self.writer.events.size).splitlines() if config.resumes else []
        epoch_starts_s = {each["start_s"] for each in map(events.decode, recorded) if each and each["event"] == "epoch"}
        self._phases = PhaseTotals(begin, self.event_log, self._last_profile, epoch_starts_s)
        self._idle = IdleTracker(begin.at, self.event_log, self._last_profile)
        self._steps = StepTotals(begin.at, self._last_profile)
        self._stalls = StallDetector(begin.at, self._settings.stall_timeout, self.event_log)
        self._written_s = self._profile_due_s = 0.0
        if config.resumes:
            self._written_s = min(time.monotonic(), config.ended_at or float("inf")) - begin.at
            since_s = self._last_rows[0].elapsed_s if self._last_rows else 0.0
            self.event_log.incident("restart", "the sampler was restarted", gap_s=round(self._written_s - since_s, 3))
        self._ended_s = self._written_s
        return start

    def heartbeat(self, has_last_update: bool) -> Heartbeat:
        devices = self.devices
        return Heartbeat(devices.driver_silent_s, has_last_update, self._idle.wants_dense_samples, devices.gpu_use)

    def observe(self, update: Update) -> None:
        self.devices.follow_trainer(update.torch_devices, update.visibility)
        self._phases.add(update.progress)
        self._steps.add(update.progress)
        self._idle.add(update)
        self._marks.extend(update.marks)
        self._run_edges.extend(update.run_edges)
        if update.has_unmeasured_ranks and not self._has_noted_ranks:
            self._has_noted_ranks = True
            self.event_log.incident(UNKNOWN_RANKS, _UNMEASURED_RANKS, warn=True)
        if update.failure:
            self.event_log.event("failure", **update.failure)
        self._stalls.observe(update, self.devices.histories)

    def advance(self) -> float:
        """Record what is due. Returns the `time.monotonic()` instant at which to call again."""
        now, histories = time.monotonic(), self.devices.histories
        settled_until = min((history.settled_until(now) for history in histories), default=now)
        self._settle(settled_until - _PHASE_DELAY_S)
        self._note_silence()
        next_end_s = self._end_intervals(now - self._origin)
        # The trainer reports an interval's phases at its end, which takes a moment too.
        while self._unwritten and self._origin + self._unwritten[0][0] <= min(settled_until, now - _PHASE_DELAY_S):
            self._write_interval(*self._unwritten.popleft())
        for history in histories:
            history.trim(now, self._settings.probing_interval)
            history.needed_at = self._origin + (self._unwritten[0][0] if self._unwritten else next_end_s)
        if now - self._origin >= self._profile_due_s:
            self._write_profile(now)
        return min(self._origin + next_end_s, now + _CHECK_PERIOD_S if self._unwritten else math.inf)

    def end(self, at: float, outcome: str) -> Path:
        """Write the rest and close the recording. Returns the job's folder."""
        assert self._host is not None
        self.devices.end(at)
        self._settle(math.inf)
        end_s = max(at - self._origin, self._written_s + 1e-5)
        self._end_intervals(end_s)
        for tick_s, host in self._unwritten:
            if tick_s < end_s - 1e-5:
                self._write_interval(tick_s, host)
        self._write_interval(end_s, self._host.read(), Flag.FINAL)
        self._write_profile(at)
        self.event_log.log(Tags(self._totals.tags(end_s)))
        self.writer.end(outcome, end_s)
        return self.writer.close().folder.parent

    def brief(self) -> str:
        """This rank's figures in one line."""
        return self._totals.brief(self._written_s, self._waiting_s()) + (
            " [SIMULATED]" if self.devices.is_simulated else ""
        )

    def _waiting_s(self) -> float:
        seconds = [each.power.levels.waiting_s(each.default_power_limit_W) or 0.0 for each in self.devices.histories]
        return sum(seconds) / max(len(seconds), 1)

    def _open_devices(self, resume: dict[int, EnergyTotals]) -> DeviceSet:
        if self._settings.backend == "dcgm":
            from itwin_profile.sampler.dcgm.device_set import DCGMDeviceSet

            return DCGMDeviceSet(self._config, self.event_log, resume)
        return DriverDeviceSet(self._config, self.event_log, self._trainer_pids, resume, self._last_profile)

    def _trainer_pids(self) -> set[int]:
        return self._host.pids if self._host else {self._config.measured_pid}

    def _settle(self, until: float) -> None:
        """Account for the phases, stack samples and marks before `until`, up to which the histories are complete."""
        while self._marks and self._marks[0].at <= until:
            number, at, progress = self._marks.popleft()
            self._settle(at - 1e-9)
            usage = {history.number: history.cut(at).usage for history in self.devices.histories}
            totals = {**self._phases.snapshot(self.devices.histories, progress), **self._idle.snapshot()}
            self.event_log.event(
                "mark", number=number, elapsed_s=at - self._origin, sampler=os.getpid(), usage=usage, **totals
            )
        histories = self.devices.histories
        while self._run_edges and self._run_edges[0].at <= until:
            run_id, uri, at, is_open, thread = self._run_edges.popleft()
            edge = {"run_id": run_id, "tracking_uri": redact(uri), "is_open": is_open, "thread": thread}
            usage = {history.number: history.cut(at).usage for history in histories}
            self.event_log.event("run", **edge, elapsed_s=max(at - self._origin, 0), sampler=os.getpid(), usage=usage)
        self._phases.settle(histories, until)
        self._steps.settle(histories, until)
        is_made_up = self.devices.is_simulated and self._settings.backend != DEMO_BACKEND  # Such idleness has no cause.
        self._idle.settle([] if is_made_up else histories, until)

    def _end_intervals(self, elapsed_s: float) -> float:
        """Read the host for each interval that has ended by `elapsed_s`. Returns the end of the next one."""
        from itwin_profile.backends.host import HostReading

        assert self._host is not None
        while (
            end_s := next_tick(self._ended_s, self._settings.probing_interval, self._settings.warmup_time)
        ) <= elapsed_s:
            is_timely = elapsed_s - end_s <= _MAX_HOST_DELAY_S
            self._unwritten.append((end_s, self._host.read() if is_timely else HostReading(None, None, None)))
            self._ended_s = end_s
            if is_timely and self._host.is_trainer_stopped:
                self._idle.note_suspension(self._origin + end_s)
        return end_s

    def _write_interval(self, end_s: float, host: "HostReading", flags: Flag = Flag.NONE) -> None:
        start_s = self._written_s
        if end_s <= self._settings.warmup_time + EPSILON_S:
            flags |= Flag.WARMUP
        phase = self._phases.number_for(self._origin + start_s, self._origin + end_s)
        rows = self._rows.make(self.devices.histories, host, start_s, end_s, phase, flags)
        self.writer.interval(rows)
        for history in self.devices.histories:
            if history.idle_until is not None:
                self._totals.add_idle_start(history.number, min(history.idle_until - self._origin, start_s))
        self._totals.add(rows)
        self._written_s = end_s
        if self.on_statistics and (values := interval_statistics(rows, self.devices.histories, self._origin)):
            self.on_statistics(Metrics(values, 0, 0))

    def _write_profile(self, now: float) -> None:
        histories, elapsed_s = self.devices.histories, now - self._origin
        devices = {history.number: history.profile() for history in histories}
        content = {
            **self._phases.snapshot(histories),
            **self._steps.snapshot(),
            **self._idle.snapshot(),
            **self._idle.details(),
            **self._totals.snapshot(self.writer.samples.size),
        }
        self.writer.profile({"elapsed_s": elapsed_s, "devices": devices, **content})
        # Each holds all totals, and only the last is read. So they grow rarer as the job grows older.
        self._profile_due_s = elapsed_s + min(max(elapsed_s / 20, 2.0), 300.0)

    def _note_silence(self) -> None:
        was_silent, self._is_driver_silent = self._is_driver_silent, self.devices.driver_silent_s > _SILENT_DRIVER_S
        if self._is_driver_silent and not was_silent:
            self.event_log.incident("hang", "the GPU driver does not answer; sampling resumes when it does", warn=True)
