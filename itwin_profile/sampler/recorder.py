"""`Recorder`: one rank's measurement of one call, from the GPUs' histories and the trainer's news to the recording."""

import math
import socket
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from itwin_profile.common.cores import ranks_on_node
from itwin_profile.common.log import Warn
from itwin_profile.loggers.entries import Metrics
from itwin_profile.recording import events
from itwin_profile.recording.events import COMMAND, OUTLIVED, UNKNOWN_RANKS, Event, Start, read_last
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.samples import Flag, read_last_interval
from itwin_profile.recording.steps import FIRST_STEPS
from itwin_profile.recording.warmup import EPSILON_S, next_tick
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.sampler.allocation import record_allocation
from itwin_profile.sampler.brief import Brief
from itwin_profile.sampler.devices.device_set import DeviceSet, DriverDeviceSet
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.rows import RowMaker, interval_statistics, resume_points
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.hang_watch import HangWatch
from itwin_profile.sampler.memory_watch import MemoryWatch
from itwin_profile.sampler.phases import RowPhases
from itwin_profile.sampler.protocol import Begin, Heartbeat, SamplerConfig, Update
from itwin_profile.sampler.stillness import StillnessDetector
from itwin_profile.sampler.tallies import TallyLog
from itwin_profile.sampler.trainer_news import TrainerNews
from itwin_profile.settings import DEMO_BACKEND

if TYPE_CHECKING:
    from itwin_profile.backends.host import HostReading, HostSource

_CHECK_PERIOD_S = 0.32  # for an interval whose readings are not all in
_MAX_SLEEP_S = 1.0  # so that a suspension shows, however long the interval is
_PHASE_DELAY_S = 0.15  # A phase's energy needs the update after its end too.
_MAX_HOST_DELAY_S = 1.0  # A later reading of the host would not be of its interval.
_MIN_PAUSE_S = 3.0  # A busy machine holds the sampler up for less.
_SILENT_DRIVER_S = 3.0
_MIN_ROW_S = 1e-5
# Only the last profile is read, so they grow rarer as the call grows older.
_MIN_PROFILE_PERIOD_S = 2.0
_MAX_PROFILE_PERIOD_S = 300.0
_PROFILE_PERIOD_OVER_AGE = 0.05
_UNMEASURED_RANKS = "the script has ranks that this job lacks; start it with `itwin-profile run` to measure each"
_OUTLIVED = "a process of the job still used a GPU when its command ended, and the total lacks the rest of that"


class Recorder:
    """Appends a row for each GPU and interval, and the trainer's news. Reading starts at once, the call at `begin`."""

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
        self.devices = self._open_devices(resume_points(self._last_rows, resumed.at) if resumed else {})
        self._unwritten: deque[tuple[float, HostReading]] = deque()  # intervals that have ended, by their end
        self._is_driver_silent = self._has_noted_ranks = self._has_noted_training = self._is_training = False
        self._cpu_percent: float | None = None
        self._due = math.inf
        self.on_statistics: Callable[[Metrics], None] | None = None

    def begin(self, begin: Begin) -> Start:
        self.devices.begin(begin.at)
        from itwin_profile.backends.host import HostSource  # Only now: until here, training has been waiting.

        config, self._origin = self._config, begin.at
        self._host = HostSource(config.measured_pid, is_tree=bool(config.tree))
        start = Start(
            "measurement",
            config.job,
            config.rank,
            begin.unix_time,
            socket.gethostname(),
            config.trainer_pid,
            config.strategy,
            self._settings,
            subject=config.subject,
            launcher_pid=config.launcher_pid,
        )
        self.event_log.begin(start, begin.at)
        if config.tree and not config.resumes:
            self.event_log.incident(UNKNOWN_RANKS, "measured from outside, which shows neither ranks nor idle causes")

        earlier = self._earlier_events()
        tallies = TallyLog(self.writer, self.event_log, earlier)
        self._rows, self._row_phases = RowMaker(begin.at, self._last_rows), RowPhases(self.event_log, earlier)
        self._news = TrainerNews(begin, self.event_log, tallies, earlier, self._last_profile)
        self._stillness = StillnessDetector(config, begin.at, self.event_log, self._news.lines.sources.get)
        self._hangs = HangWatch(self.writer.files.folder.parent, config.rank, begin.unix_time, self.event_log)
        self._memory = MemoryWatch(config.measured_pid, ranks_on_node(config.rank), self.event_log)
        record_allocation(config.rank, self.event_log)
        self._brief = Brief(begin.at, self._last_rows)
        self._written_s = self._profile_due_s = 0.0
        if config.resumes:
            self._written_s = min(time.monotonic(), config.ended_at or math.inf) - begin.at
            since_s = self._last_rows[0].elapsed_s if self._last_rows else 0.0
            self.event_log.incident("restart", "the sampler was restarted", gap_s=round(self._written_s - since_s, 3))
        self._ended_s = self._written_s
        return start

    def heartbeat(self, has_last_update: bool) -> Heartbeat:
        return Heartbeat(
            self.devices.driver_silent_s,
            has_last_update,
            self._news.excerpts.wants_dense_samples,
            self._stillness.wants_snapshot,
        )

    def observe(self, update: Update) -> None:
        self.devices.follow_trainer(update)
        self._news.add(update)
        self._row_phases.add(update.progress)
        self._stillness.observe(update)
        self._memory.torch_MiB = update.torch_memory_MiB or self._memory.torch_MiB
        self._is_training = update.progress.steps > FIRST_STEPS
        if update.training_since is not None and not self._has_noted_training:
            self._has_noted_training = True
            self.event_log.event("training", elapsed_s=max(update.training_since - self._origin, 0.0))
        if update.has_unmeasured_ranks and not self._has_noted_ranks:
            self._has_noted_ranks = True
            self.event_log.incident(UNKNOWN_RANKS, _UNMEASURED_RANKS, warn=True)
        if update.failure:
            self.event_log.event("failure", **update.failure)

    def advance(self) -> float:
        """Record what is due. Returns the `time.monotonic()` instant at which to call again."""
        now, histories = time.monotonic(), self.devices.histories
        if now - self._due >= _MIN_PAUSE_S:
            self.event_log.event("pause", start_s=self._due - self._origin, seconds=now - self._due)
            self._stillness.note_life(now)
        settled_until = min((history.settled_until(now) for history in histories), default=now)
        self._settle(settled_until - _PHASE_DELAY_S)
        self._note_silence()

        next_end_s = self._end_intervals(now - self._origin)
        # The trainer reports an interval's phases at its end, which takes a moment too.
        while self._unwritten and self._origin + self._unwritten[0][0] <= min(settled_until, now - _PHASE_DELAY_S):
            self._write_interval(*self._unwritten.popleft())
        assert self._host is not None
        self._stillness.look(now, self._host, self._cpu_percent, histories)
        self._hangs.check(self._stillness.stillness, now - self._origin)
        for history in histories:
            history.trim(now, self._settings.probing_interval)
            history.needed_at = self._origin + (self._unwritten[0][0] if self._unwritten else next_end_s)
        if now - self._origin >= self._profile_due_s:
            self._write_profile(now)
        self._due = min(self._origin + next_end_s, now + (_CHECK_PERIOD_S if self._unwritten else _MAX_SLEEP_S))
        return self._due

    def note_death(
        self, unix_time: float, signal: str | None, was_sent_to_group: bool, scheduler_reason: str | None
    ) -> None:
        """For a trainer that has not returned."""
        site = self._stillness.site
        location = site and (site.inside or site.location)
        self.event_log.event(
            "death",
            unix_time=unix_time,
            signal=signal,
            was_sent_to_group=was_sent_to_group,
            scheduler_reason=scheduler_reason,
            was_out_of_memory=self._memory.has_seen_oom_kill,
            location=location,
            source=self._news.lines.sources.get(location or ""),
        )
        self._memory.record(time.monotonic() - self._origin, None)

    def end(self, at: float, outcome: str) -> Path:
        """Write the rest and close the recording. Returns the job's folder."""
        assert self._host is not None
        self.devices.end(at)
        self._settle(math.inf)
        end_s = max(at - self._origin, self._written_s + _MIN_ROW_S)
        self._end_intervals(end_s)
        for tick_s, host in self._unwritten:
            if tick_s < end_s - _MIN_ROW_S:
                self._write_interval(tick_s, host)
        self._write_interval(end_s, self._host.read(), Flag.FINAL)
        if outcome == "returned":
            self._stillness.note_life(at)
            self._hangs.check(None, end_s)
        self._write_profile(at)
        if self._config.subject == COMMAND:
            self.event_log.event("command", outcome=outcome)
            if outcome == "returned" and self.devices.has_running_children:
                self.event_log.incident(OUTLIVED, _OUTLIVED, warn=True)
        self.writer.end(outcome, end_s)
        return self.writer.close().folder.parent

    def brief(self) -> str:
        """This rank's figures in one line."""
        text = self._brief.text(self.devices.histories, self._last_rows)
        return f"{text} [SIMULATED]" if self.devices.is_simulated else text

    def _open_devices(self, resume: dict[int, EnergyTotals]) -> DeviceSet:
        if self._settings.backend == "dcgm":
            from itwin_profile.sampler.dcgm.device_set import DCGMDeviceSet

            return DCGMDeviceSet(self._config, self.event_log, resume)
        return DriverDeviceSet(self._config, self.event_log, self._trainer_pids, resume, self._last_profile)

    def _trainer_pids(self) -> set[int]:
        return self._host.pids if self._host else {self._config.measured_pid}

    def _earlier_events(self) -> list[Event]:
        """Those of the samplers that this one replaces."""
        if not self._config.resumes:
            return []
        lines = self.writer.events.read(0, self.writer.events.size).splitlines()
        return [event for event in map(events.decode, lines) if event]

    def _settle(self, until: float) -> None:
        histories = self.devices.histories
        is_made_up = self.devices.is_simulated and self._settings.backend != DEMO_BACKEND  # Such idleness has no cause.
        self._news.settle(histories, until, has_causes=not is_made_up)
        self._brief.settle(histories, until)

    def _end_intervals(self, elapsed_s: float) -> float:
        """Read the host for each interval that has ended by `elapsed_s`. Returns the end of the next one."""
        from itwin_profile.backends.host import HostReading

        assert self._host is not None
        interval_s, warmup_s = self._settings.probing_interval, self._settings.warmup_time
        while (end_s := next_tick(self._ended_s, interval_s, warmup_s)) <= elapsed_s:
            is_timely = elapsed_s - end_s <= _MAX_HOST_DELAY_S
            self._unwritten.append((end_s, self._host.read() if is_timely else HostReading(None, None, None)))
            self._ended_s, self._cpu_percent = end_s, self._unwritten[-1][1].cpu_utilization_percent
            if is_timely and self._host.is_trainer_stopped:
                self._news.lines.note_suspension(self._origin + end_s)
        return end_s

    def _write_interval(self, end_s: float, host: "HostReading", flags: Flag = Flag.NONE) -> None:
        start_s, histories = self._written_s, self.devices.histories
        if end_s <= self._settings.warmup_time + EPSILON_S:
            flags |= Flag.WARMUP
        phase = self._row_phases.number_for(self._origin + start_s, self._origin + end_s)
        self._last_rows = self._rows.make(histories, host, start_s, end_s, phase, flags)
        self.writer.interval(self._last_rows)
        self._written_s = end_s
        assert self._host is not None
        self._memory.add(self._last_rows, self._host, self._is_training)
        if self.on_statistics and (values := interval_statistics(self._last_rows, histories, self._origin)):
            self.on_statistics(Metrics(values, 0, 0))

    def _write_profile(self, now: float) -> None:
        histories, elapsed_s = self.devices.histories, now - self._origin
        profile = {
            "elapsed_s": elapsed_s,
            "devices": {history.number: history.profile() for history in histories},
            "shortest_span_s": max((history.shortest_span_s for history in histories), default=0.0),
            "idle_cores": self._host.idle_cores.look() if self._host else None,
        }
        if self._host and self._host.node.energy_J is not None and not self._config.resumes:
            profile["node"] = {"energy_J": self._host.node.energy_J, "source": self._host.node.source}
        self.writer.profile({**profile, **self._news.profile()})
        period_s = min(max(_PROFILE_PERIOD_OVER_AGE * elapsed_s, _MIN_PROFILE_PERIOD_S), _MAX_PROFILE_PERIOD_S)
        self._profile_due_s = elapsed_s + period_s

    def _note_silence(self) -> None:
        was_silent, self._is_driver_silent = self._is_driver_silent, self.devices.driver_silent_s > _SILENT_DRIVER_S
        if self._is_driver_silent and not was_silent:
            self.event_log.incident("hang", "the GPU driver does not answer; sampling resumes when it does", warn=True)
