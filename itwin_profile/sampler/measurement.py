"""One rank's measurement of one call: from the gauges and the trainer's marks to the recording."""

import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from itwin_profile.clock import next_tick
from itwin_profile.loggers.entries import Metrics, Tags
from itwin_profile.messages import Assignment, Begin, Update
from itwin_profile.notices import Notify
from itwin_profile.recording.events import Start, read_last
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.samples import Flag, or_none, outlasts_warmup
from itwin_profile.recording.usage import Usage
from itwin_profile.recording.writer import StreamWriter, read_last_interval
from itwin_profile.sampler.diary import Diary
from itwin_profile.sampler.extremes import interval_statistics
from itwin_profile.sampler.fleets import open_fleet
from itwin_profile.sampler.idle_account import IdleAccount
from itwin_profile.sampler.phase_account import PhaseAccount
from itwin_profile.sampler.rows import RowMaker, resume_points
from itwin_profile.sampler.stalls import StallWatch
from itwin_profile.units import format_duration, format_energy, format_percent

if TYPE_CHECKING:
    from itwin_profile.backends.host import HostSource

_ROW_DELAY_S = 0.12  # An interval is written once the sensors have updated past its end.
_SETTLE_DELAY_S = 0.35  # Phases and stack samples need the update after that one too.
_LAST_UPDATE_WAIT_S = 0.4
_SILENT_DRIVER_S = 3.0


class Measurement:
    """Reading starts at once. The call's own clock starts with `begin`, which a restarted sampler knows already."""

    def __init__(self, assignment: Assignment, notify: Notify) -> None:
        self._assignment, self._settings = assignment, assignment.settings
        job_folder = Path(self._settings.savedir) / assignment.job.job_id
        files = StreamFiles(rank_folder(job_folder, assignment.rank.global_rank), assignment.call_id)
        resumed = assignment.resumes
        self._last_rows = read_last_interval(files.samples)[0] if resumed else []
        self._last_profile = (read_last(files.profile) if resumed else None) or {}
        self.writer = StreamWriter(files, notify, resume=resumed is not None)
        self.diary = Diary(self.writer, notify)
        self._host: HostSource | None = None
        resume = resume_points(self._last_rows, resumed.at) if resumed else {}
        self.fleet = open_fleet(assignment, self.diary, self._trainer_pids, resume)
        self._in_warmup = self._after_warmup = Usage()
        self._is_driver_silent = False
        self.on_statistics: Callable[[Metrics], None] | None = None

    def begin(self, begin: Begin) -> Start:
        from itwin_profile.backends.host import HostSource  # Only now: until here, training has been waiting.

        assignment, self._origin = self._assignment, begin.at
        self._host = HostSource(assignment.trainer_pid)
        start = Start(
            "measurement", assignment.job, assignment.rank, begin.unix_time, socket.gethostname(),
            assignment.trainer_pid, assignment.strategy, self._settings,
        )  # fmt: skip
        self.diary.begin(start, begin.at)
        self._rows = RowMaker(begin.at, self._last_rows)
        self._phases = PhaseAccount(begin, self.diary, self._last_profile)
        self._idle = IdleAccount(self._last_profile)
        self._stalls = StallWatch(begin.at, self._settings.stall_timeout, self.diary)
        self._written_s = self._profile_due_s = 0.0
        if assignment.resumes:
            self._written_s = min(time.monotonic(), assignment.ended_at or float("inf")) - begin.at
            since_s = self._last_rows[0].elapsed_s if self._last_rows else 0.0
            self.diary.incident("restart", "the sampler was restarted", gap_s=round(self._written_s - since_s, 3))
        return start

    def observe(self, update: Update) -> None:
        self.fleet.follow_torch(update.torch_devices)
        self._phases.add(update.progress)
        self._idle.add(update.stack_samples)
        self._stalls.observe(update, self.fleet.gauges)

    def advance(self) -> float:
        """Record what is due. Returns the `time.monotonic()` instant at which to call again."""
        now, gauges = time.monotonic(), self.fleet.gauges
        self._settle(now - _SETTLE_DELAY_S)
        self._note_silence()
        while True:
            end_s = next_tick(self._written_s, self._settings.probing_interval, self._settings)
            end = self._origin + end_s
            if now < end + _ROW_DELAY_S:
                break
            if any(gauge.is_worth_waiting_for(end, now) for gauge in gauges):
                return now + 0.05
            self._write_interval(end_s)
        if now - self._origin >= self._profile_due_s:
            self._write_profile(now)
        for gauge in gauges:
            gauge.tidy(now, self._settings.probing_interval)
        return end + _ROW_DELAY_S

    def end(self, at: float, outcome: str) -> None:
        deadline = time.monotonic() + _LAST_UPDATE_WAIT_S
        if self.fleet.is_ready.wait(_LAST_UPDATE_WAIT_S) and self._assignment.read_gpus:
            for gauge in self.fleet.gauges:
                with gauge.lock:
                    gauge.lock.wait_for(lambda gauge=gauge: gauge.knows(at), max(deadline - time.monotonic(), 0))  # type: ignore[misc]
                    if not gauge.knows(at):
                        gauge.energy.settle()
        self.fleet.stop()
        self._settle(float("inf"))
        end_s = max(at - self._origin, self._written_s + 1e-5)
        while (tick_s := next_tick(self._written_s, self._settings.probing_interval, self._settings)) < end_s - 1e-5:
            self._write_interval(tick_s)
        self._write_interval(end_s, Flag.FINAL)
        self._write_profile(at)
        self.diary.log(Tags({"gpu_energy_method": self._rows.energy_method}))
        self.diary.event("end", outcome=outcome, elapsed_s=end_s)

    def brief(self) -> str:
        """This rank's figures in one line."""
        parts = [format_duration(self._written_s)]
        if self._rows.energy_J is not None:
            parts.append(f"{format_energy(self._rows.energy_J)} of GPU energy ({self._rows.energy_method})")
        usage = self._after_warmup
        if not outlasts_warmup(usage.busy_covered_s, self._in_warmup.busy_covered_s):
            usage = usage.plus(self._in_warmup)
        if usage.busy_covered_s:
            parts.append(f"{format_percent(100 * usage.busy_s / usage.busy_covered_s)} utilisation")
        return ", ".join(parts) + (" [SIMULATED]" if self.fleet.is_simulated else "")

    def _trainer_pids(self) -> set[int]:
        return self._host.pids if self._host else {self._assignment.trainer_pid}

    def _settle(self, until: float) -> None:
        gauges = self.fleet.gauges
        self._phases.settle(gauges, until)
        self._idle.settle([] if self.fleet.is_simulated else gauges, until)  # Made-up idleness has no cause.

    def _write_interval(self, end_s: float, flags: Flag = Flag.NONE) -> None:
        assert self._host is not None
        start_s = self._written_s
        if end_s <= self._settings.warmup_time + 1e-6:
            flags |= Flag.WARMUP
        phase = self._phases.number_for(self._origin + start_s, self._origin + end_s)
        rows = self._rows.make(self.fleet.gauges, self._host.read(), start_s, end_s, phase, flags)
        self.writer.interval(rows)
        self._written_s = end_s
        if self.on_statistics and (values := interval_statistics(rows, self.fleet.gauges, self._origin)):
            self.on_statistics(Metrics(values, 0, 0))
        for row in rows:
            if (percent := or_none(row.utilization_percent)) is not None:
                usage = Usage(busy_s=percent / 100 * row.duration_s, busy_covered_s=row.duration_s)
                if flags & Flag.WARMUP:
                    self._in_warmup = self._in_warmup.plus(usage)
                else:
                    self._after_warmup = self._after_warmup.plus(usage)

    def _write_profile(self, now: float) -> None:
        gauges, elapsed_s = self.fleet.gauges, now - self._origin
        lowest_W = {gauge.number: gauge.lowest_power_W for gauge in gauges}
        content = {**self._phases.snapshot(gauges), **self._idle.snapshot()}
        self.writer.profile({"elapsed_s": elapsed_s, "lowest_power_W": lowest_W, **content})
        # Each holds all totals, and only the last is read. So they grow rarer as the job grows older.
        self._profile_due_s = elapsed_s + min(max(elapsed_s / 20, 2.0), 300.0)

    def _note_silence(self) -> None:
        was_silent, self._is_driver_silent = self._is_driver_silent, self.fleet.driver_silent_s > _SILENT_DRIVER_S
        if self._is_driver_silent and not was_silent:
            self.diary.incident("hang", "the GPU driver does not answer; sampling resumes when it does", warn=True)
