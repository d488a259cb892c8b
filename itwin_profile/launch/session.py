"""The measurement of one Python process below `run`.

It records what the process shows of itself. Whether that makes it a rank, a launcher or a helper is for `identity`.
"""

import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from itwin_profile.common.launch import Launch
from itwin_profile.common.log import suppress_and_log, suppress_and_warn, warn
from itwin_profile.common.processes import HELPER_PREFIX
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank, launcher_rank
from itwin_profile.common.threads import RLock, call_within, thread_id
from itwin_profile.hooks.exits import Exit
from itwin_profile.hooks.waits import hide_child
from itwin_profile.launch.config import LaunchConfig, settings_as_environment
from itwin_profile.launch.job import DefaultTarget, begin_launch, command_target, drop_if_untrained, finalize_command
from itwin_profile.launch.mailbox import Failure, Mailbox, NodeResult, make_mailbox_folder
from itwin_profile.loggers.entries import Tags
from itwin_profile.loggers.mlflow.target import PARENT_TAG, MLflowTarget, configured_tracking_uri, store_uri
from itwin_profile.monitor.failures import describe_failure
from itwin_profile.monitor.measured_call import MeasuredCall, running_call
from itwin_profile.recording.events import COMMAND, SCRIPT
from itwin_profile.recording.job_id import job_of_launch
from itwin_profile.settings import Settings

_UNPLACED_EXIT = {"error": "SystemExit", "location": "", "source": ""}


class ScriptSession:
    """One process's measured call, and its notes to the launcher. The root is the process that `run` has started."""

    def __init__(self, plan: LaunchConfig, is_root: bool) -> None:
        self._settings, self._is_root = Settings.resolve({}), is_root
        self._pid, self._thread, self._started_at = os.getpid(), thread_id(), time.time()
        self._launch = begin_launch(self._settings, plan.name)
        self._is_command = is_root and self._launch != Launch.from_environment()
        self._default_target = DefaultTarget()
        self._owns_mailbox = plan.mailbox is None
        self._plan = replace(plan, mailbox=plan.mailbox or make_mailbox_folder())
        self._mailbox = Mailbox(self._plan.mailbox)
        self._has_replaced_itself = plan.measured_pid == self._pid  # by an `exec`
        self._launcher_pid = None if self._has_replaced_itself else plan.measured_pid
        if self._has_replaced_itself:
            _hide_earlier_sampler()
        self._lock = RLock()
        self._call: MeasuredCall | None = None
        self._open_runs: dict[str, MLflowTarget] = {}
        self._last_created_run: dict[int, str] = {}  # by thread: the newest that a client made below no other
        self._ending = Exit()
        self._has_ended = False
        self._first_world_size = launcher_rank().world_size

    def measure(self, rank: Rank | None, is_training: bool) -> None:
        """Measure as `rank` from now on. With None, the rank stays."""
        with self._lock:
            is_measured_by_script = running_call() not in (None, self._call)
            if self._has_ended or is_measured_by_script:
                return
            if rank is not None or self._call is None:
                self._take_place(rank or discover_rank(), is_training)
            if is_training and self._call is not None:
                self._call.note_training()
                self._export()
                if not self._is_root:
                    self._mailbox.post_busy(True)

    def open_run(self, run: Any, client: Any) -> None:
        """With no `client`, the run is the active one."""
        run_id = run.info.run_id
        with self._lock:
            if self._call is None or run_id in self._open_runs:
                return
            if client is not None and PARENT_TAG not in run.data.tags:
                # Such a run is often never ended, and the next one is its successor, not a part of it.
                self.close_run(self._last_created_run.get(thread_id(), ""))
                self._last_created_run[thread_id()] = run_id
            uri = store_uri(client.tracking_uri) if client else configured_tracking_uri()
            if uri is not None:
                self._open_runs[run_id] = MLflowTarget(uri, run_id=run_id, experiment_id=run.info.experiment_id)
                self._call.runs.open(self._open_runs[run_id])

    def close_run(self, run_id: str) -> None:
        with self._lock:
            if self._call is not None and (target := self._open_runs.pop(run_id, None)) is not None:
                self._call.runs.close(target)

    def note_ending(self, ending: Exit) -> None:
        """The script's main thread is over. The other nodes hear of a failure at once."""
        if os.getpid() != self._pid:  # The script has forked.
            return
        self._ending = Exit(ending.code)  # Its exception would keep the script's objects alive.
        if self._call is not None and ending.code != 0:
            self._call.observer.failure = describe_failure(ending.error) or _UNPLACED_EXIT
        if self._is_root and ending.code:
            message = f"rank {discover_rank().global_rank} {ending.account}"
            self._mailbox.post_failure(Failure(int(os.environ.get("GROUP_RANK", 0)), ending.code, message, time.time()))

    def end(self, ending: Exit | None = None, is_hurried: bool = False) -> None:
        """With no `ending`, the noted one counts. A process that `is_hurried` leaves the rest to its sampler."""
        if os.getpid() != self._pid or self._has_ended:
            return
        self._has_ended = True
        if ending is not None:
            self.note_ending(ending)
        if self._is_root and not self._ending.code:
            self._mailbox.post_success()
        if self._is_command and not is_hurried:
            with suppress_and_log("cannot flush the output"):  # It comes before our closing lines.
                sys.stdout.flush()

        with suppress_and_warn("the job's last steps failed"), self._lock:
            if self._call is not None:
                self._finalize(self._call, "raised" if self._ending.code else "returned", is_hurried)
        self._mailbox.post_busy(False)
        if self._owns_mailbox:
            with suppress_and_log("cannot clear up"):
                if (result := self._mailbox.result) is not None:
                    warn(str(result))
                self._mailbox.remove()

    def _take_place(self, rank: Rank, is_training: bool) -> None:
        """A stream has one rank and one job, so a process that learns of another begins a new stream."""
        if self._plan.is_on_one_machine:
            rank = replace(rank, multi_node=False)
        job, earlier = self._launch.job, self._call
        if is_training:
            timeout_s = self._settings.start_timeout + self._settings.flush_timeout
            job = call_within(timeout_s, partial(job_of_launch, self._launch, rank)) or job
        if earlier is not None:
            if (_place(earlier.rank), earlier.job) == (_place(rank), job):
                return
            earlier.runs.withdraw()
            earlier.stop(is_quiet=True, finalizes=False)
            if self._is_command and earlier.job != job and earlier.job_folder is not None:
                drop_if_untrained(earlier.job_folder, self._started_at)

        self._mailbox.post_process(Path(self._settings.savedir, job.job_id), rank.global_rank, self._is_command)
        self._call = MeasuredCall(
            self._settings,
            rank,
            job,
            subject=COMMAND if self._is_command else SCRIPT,
            launch=self._launch,
            launcher_pid=self._launcher_pid,
            training_thread=self._thread,
            find_default_target=partial(self._find_default_target, rank, job),
        )
        if is_training:
            self._call.note_training()
        self._call.start()
        for target in self._open_runs.values():
            self._call.runs.open(target)
        self._export()

    def _find_default_target(self, rank: Rank, job: JobIdentity) -> MLflowTarget | None:
        if self._is_command:
            return command_target(self._default_target, rank, job, self._mailbox)
        return self._default_target(rank)

    def _export(self) -> None:
        """Tell the processes that the script starts where they are."""
        plan = replace(self._plan, launcher_rank=_place(launcher_rank()), measured_pid=self._pid)
        if self._call is not None and self._call.observer.training_since is not None:
            plan = replace(plan, is_below_rank=True)
        savedir = settings_as_environment({"savedir": self._settings.savedir})
        os.environ.update({**plan.as_environment(), **self._launch.as_environment(), **savedir})

    def _finalize(self, call: MeasuredCall, outcome: str, is_hurried: bool) -> None:
        is_all_there_is = self._is_command and not self._mailbox.ranks_below
        call.stop(outcome, is_quiet=not is_all_there_is, finalizes=False, is_hurried=is_hurried)
        if is_hurried:
            return
        has_started_ranks = self._is_root and call.rank.world_size > self._first_world_size
        if has_started_ranks and outcome == "returned":  # Lightning does not wait for them.
            self._mailbox.wait_for_busy_ranks(self._settings.flush_timeout + self._settings.finish_timeout)
        if call.rank.local_rank == 0 and call.job_folder and (result := self._mailbox.result) is not None:
            _log_result(result, call.job_folder, call.rank.global_rank)

        if call.has_handed_over:
            return
        is_a_rank = call.observer.training_since or call.runs.has_opened_any or call.rank.world_size > 1
        if self._is_command:
            finalize_command(call, outcome, self._mailbox, self._started_at)
        elif (
            is_a_rank or self._has_replaced_itself or not self._mailbox.has_command
        ):  # A helper is left to the command.
            call.finalize_later(outcome, prints_result=call.rank.global_rank == 0)
            call.finish()


def _hide_earlier_sampler() -> None:
    """That of the program before the `exec` is still a child of this process, or its zombie is."""
    import psutil

    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() == psutil.STATUS_ZOMBIE or child.cmdline()[-1:] == [f"{HELPER_PREFIX}sampler"]:
                hide_child(child.pid)


def _place(rank: Rank) -> tuple[int, int]:
    return rank.global_rank, rank.world_size


def _log_result(result: NodeResult, job_folder: Path, global_rank: int) -> None:
    """Through the recording, so that `sync` delivers it where the tracker cannot be reached now."""
    from itwin_profile.delivery.finalize import recorded_target
    from itwin_profile.delivery.trainer_log import TrainerLog
    from itwin_profile.recording.reader import read_streams

    streams = read_streams(job_folder, global_rank)
    if result.best_model_path is None or (target := recorded_target(streams)) is None:
        return
    target = replace(target, has_own_span=False)
    start, prefix = streams[-1].start, f"node_{result.node_rank}/" if result.node_rank else ""
    facts = {name: getattr(result, name) for name in ("monitor", "best_model_score", "best_model_path")}
    log = TrainerLog(target, start.settings, start.rank, start.job, start.strategy, warn)
    log.write(Tags({prefix + name: str(value) for name, value in facts.items() if value is not None}, on_job_too=True))
    log.close(failed=False)
    log.end_uploads(is_waiting=False)
