"""`run -- COMMAND`: the parent of any command. Its Python ranks measure themselves, and this measures the rest."""

import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from itwin_profile.common.log import suppress_and_log, suppress_and_warn, warn
from itwin_profile.common.ranks import Rank, launcher_rank
from itwin_profile.common.threads import Event, Thread
from itwin_profile.delivery.worker import sync_notice
from itwin_profile.launch.config import LaunchConfig, entry_environment, settings_as_environment
from itwin_profile.launch.joining import JOIN_TIMEOUT_S
from itwin_profile.launch.mailbox import Mailbox
from itwin_profile.launch.session import begin_launch
from itwin_profile.launch.signals import Child
from itwin_profile.loggers.mlflow.logger import MLFlowLogger
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.monitor import finalizer
from itwin_profile.monitor.launched import TreeMonitor
from itwin_profile.recording.claims import measured_pids
from itwin_profile.recording.events import OUTSIDE
from itwin_profile.recording.reader import Stream, open_stream, read_streams
from itwin_profile.recording.rearrange import BEFORE_RANKS, add_as_rank, append_event, move_stream, set_aside
from itwin_profile.sampler.protocol import GPUUse, ProcessTree
from itwin_profile.settings import Settings

_CHECK_PERIOD_S = 0.1
_QUIET_S = 1.0  # with no Python process, before the visible GPUs are measured from outside again
_LAST_RANKS_S = 4.0
_KILLING = {signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGXCPU, signal.SIGUSR1, signal.SIGUSR2}


def run_command(command: Sequence[str], settings: Settings, plan: LaunchConfig) -> int:
    """Returns the command's exit code, which is negative for a signal."""
    child = Child()
    with tempfile.TemporaryDirectory(prefix="itwin-profile-", ignore_cleanup_errors=True) as folder:
        session = CommandSession(settings, replace(plan, mailbox=folder), Path(folder))
        exit_code = 127
        try:
            exit_code = child.run(command, session.environment())
        except OSError as error:
            warn(f"error: cannot run {command[0]} ({error.strerror})")
        child.accept_interrupts()
        with suppress(KeyboardInterrupt), suppress_and_warn("the job's last steps failed"):
            session.end(_outcome(exit_code, child.received))
    return exit_code


def _outcome(exit_code: int, signals: set[int]) -> str:
    is_cancelled = bool(signals & {signal.SIGTERM, signal.SIGHUP}) and (exit_code != 0 or "SLURM_JOB_ID" in os.environ)
    return "killed" if is_cancelled or -exit_code in _KILLING else "raised" if exit_code else "returned"


class CommandSession:
    """Until a Python process measures itself, the command as a whole is rank 0.

    From then on, only those GPUs are measured from outside on which the driver lists some other of its processes.
    They become one more rank.
    """

    def __init__(self, settings: Settings, plan: LaunchConfig, folder: Path) -> None:
        self._settings, self._plan, self._folder, self._rank = settings, plan, folder, launcher_rank()
        self._launch = begin_launch(settings, plan.name)
        self._job_folder = Path(settings.savedir, self._launch.job.job_id)
        self._target = MLFlowLogger().target.joining_active_run(self._rank)
        self._monitor: TreeMonitor | None = None
        self._is_whole, self._is_over, self._thread = False, Event(), None
        self._others: list[Stream] = []
        self._has_changes = False  # that no rank's finalizer has seen
        self._is_restored = False
        with suppress_and_warn("only the command's Python processes are measured"):
            self._switch(is_whole=True)
            self._thread = Thread(self._watch)

    def environment(self) -> dict[str, str]:
        place = (self._rank.global_rank, self._rank.world_size)
        plan = replace(self._plan, command_pid=os.getpid(), launcher_rank=place)
        env = {**os.environ, **plan.as_environment(), **entry_environment(), **self._launch.as_environment()}
        if "LC_CTYPE" not in psutil.Process().environ():  # Python sets it for itself in the C locale.
            env.pop("LC_CTYPE", None)
        return {**env, **settings_as_environment({"savedir": self._settings.savedir})}

    def end(self, outcome: str) -> None:
        self._is_over.set()
        if self._thread is not None:
            self._thread.join(self._settings.start_timeout + self._settings.flush_timeout)
        self._stop(outcome)
        deadline = time.monotonic() + _LAST_RANKS_S
        while any(each.outcome is None for each in self._own_streams()) and time.monotonic() < deadline:
            time.sleep(_CHECK_PERIOD_S)  # The samplers of killed ranks are closing their recordings.
        folders = [Path(self._settings.savedir, job_id) for job_id in self._launch.job_ids()]
        jobs = [streams for folder in folders if (streams := self._streams(folder))] or [self._restore()]
        self._add_others(jobs[0])
        if len(jobs) == 1 and outcome != "returned":
            self._note_outcome(outcome)
        for folder in folders:
            self._finalize(self._streams(folder))
        finalizer.finalize()
        if len(jobs) > 1:
            warn(f"the command's processes trained side by side, as {len(jobs)} jobs; `itwin-profile list` shows them")
        if (result := Mailbox(self._folder).result) is not None:
            warn(str(result))
        if not any(each.is_live for each in self._own_streams()):
            shutil.rmtree(self._launch.folder, ignore_errors=True)

    def _watch(self) -> None:
        began_at = seen_at = time.monotonic()
        while not self._is_over.wait(min(max((time.monotonic() - began_at) / 100, _CHECK_PERIOD_S), 1.0)):
            with suppress_and_log("cannot follow the command"):
                has_ranks = self._has_ranks()
                seen_at = time.monotonic() if has_ranks else seen_at
                if self._is_whole and has_ranks:
                    self._switch(is_whole=False)
                elif (
                    not self._is_whole and time.monotonic() - seen_at > _QUIET_S and not self._streams(self._job_folder)
                ):
                    self._switch(is_whole=True)
                elif self._is_whole and self._monitor is not None:
                    needed = GPUUse.BUSY if time.monotonic() - seen_at > JOIN_TIMEOUT_S else GPUUse.BY_DESCENDANT
                    if self._monitor.gpu_use >= needed:
                        self._monitor.runs.choose(self._target)

    def _has_ranks(self) -> bool:
        return bool(measured_pids(self._launch.folder) or self._launch.claims())

    def _switch(self, is_whole: bool) -> None:
        self._stop(None)
        settings = self._settings if is_whole else replace(self._settings, savedir=str(self._folder))
        tree = ProcessTree(os.getpid(), is_whole, self._launch.folder)
        self._is_whole, self._monitor = is_whole, TreeMonitor(settings, self._rank, self._launch.job, tree)
        self._monitor.start()
        if is_whole:
            self._monitor.runs.fall_back_on(self._target)

    def _stop(self, outcome: str | None) -> None:
        """`outcome` is None while the command still runs."""
        if (monitor := self._monitor) is None:
            return
        self._monitor, is_on_gpu = None, monitor.gpu_use >= GPUUse.BY_DESCENDANT
        is_the_job = self._is_whole and outcome is not None and not self._streams(self._job_folder / BEFORE_RANKS, True)
        if is_kept := self._is_whole and (is_on_gpu or is_the_job or monitor.has_tracker):
            monitor.runs.choose(self._target)
        monitor.is_quiet, monitor.was_killed = not (is_kept and outcome), outcome == "killed"
        monitor.stop(failed=outcome == "raised" and is_kept)
        if monitor.files is None or is_kept:
            return
        if self._is_whole:
            set_aside(monitor.files)
        elif monitor.gpu_use >= GPUUse.BY_DESCENDANT and (stream := open_stream(monitor.files)):
            self._others.append(stream)

    def _streams(self, job_folder: Path, only_entered: bool = False) -> list[Stream]:
        """The measurements of this launch, from any node."""
        streams = (each for each in read_streams(job_folder) if each.files.stream_id > self._launch.first_stream_id)
        return [
            each
            for each in streams
            if each.start.kind == "measurement" and not (only_entered and each.start.strategy == OUTSIDE)
        ]

    def _own_streams(self) -> list[Stream]:
        folders = (Path(self._settings.savedir, job_id) for job_id in self._launch.job_ids())
        return [each for folder in folders for each in self._streams(folder) if each.start.host == socket.gethostname()]

    def _restore(self) -> list[Stream]:
        """No process has shown that it trains. The job is then its Python scripts, or the rest if that ran longer."""
        aside = [each for each in self._streams(self._job_folder / BEFORE_RANKS) if each.start.rank == self._rank]
        longest = max(aside, key=lambda each: each.ended_at - each.start.unix_time, default=None)
        for stream in aside:
            if longest and (stream.start.strategy == OUTSIDE) == (longest.start.strategy == OUTSIDE):
                files = move_stream(stream.files, self._job_folder / stream.files.folder.name)
                append_event(files, "tracker", **self._target.with_source_tags().to_json())
                self._has_changes = self._is_restored = True
        if self._has_changes and self._rank.global_rank == 0:
            warn(f"recorded in {self._job_folder}")
        return self._streams(self._job_folder)

    def _add_others(self, streams: list[Stream]) -> None:
        size = max((each.start.rank.world_size for each in streams), default=0)
        rank = Rank(size + self._rank.global_rank, 0, size + self._rank.global_rank + 1, self._rank.multi_node)
        for stream in self._others:
            files = add_as_rank(stream, streams[0].files.folder.parent if streams else self._job_folder, rank)
            append_event(files, "tracker", **self._target_of(streams).for_all_ranks().to_json())
            self._has_changes = True

    def _note_outcome(self, outcome: str) -> None:
        ended = [each for each in self._own_streams() if each.outcome is not None]
        if last := min(reversed(ended), key=lambda each: each.global_rank, default=None):
            append_event(last.files, "command", outcome=outcome)
            self._has_changes |= last.outcome != outcome or last.start.rank.world_size > 1

    def _finalize(self, streams: list[Stream]) -> None:
        """Ranks that ended well have done this themselves."""
        own = [each for each in streams if each.start.host == socket.gethostname()]
        if not own or not (self._has_changes or any(each.outcome in (None, "killed") for each in own)):
            return
        target, folder = self._target_of(streams), own[0].files.folder.parent
        if reason := target.reason_to_only_record(self._settings, own[0].start.rank):
            warn(sync_notice(reason, folder))
        for rank, last in {each.global_rank: each for each in own}.items():
            has_printed = last.outcome == "returned" or (last.outcome == "raised" and last.start.rank.world_size == 1)
            prints_result = rank == 0 and (self._is_restored or not has_printed)
            if prints_result or not reason:
                uri, timeout_s = None if reason else target.tracking_uri, self._settings.finish_timeout
                finalizer.finalize_later(finalizer.PendingJob(folder, rank, uri, timeout_s, {}, prints_result))

    def _target_of(self, streams: list[Stream]) -> MLflowTarget:
        events = [event for stream in streams if (event := stream.last("tracker"))]
        return MLflowTarget.from_json(events[-1]) if events else self._target
