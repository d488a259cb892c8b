"""The measurement of one Python process below `run`.

A process is measured before it has shown that it trains. If others claim the job first, it was their launcher or
a helper, and what it has measured is set aside.
"""

import os
import shutil
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from itwin_profile.common.log import suppress_and_log, suppress_and_warn, warn
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank, launcher_rank
from itwin_profile.common.threads import Event, RLock, Thread, call_within, thread_id
from itwin_profile.launch.config import LaunchConfig, settings_as_environment
from itwin_profile.launch.exits import Exit
from itwin_profile.launch.joining import JOIN_TIMEOUT_S, RunJoiner
from itwin_profile.launch.mailbox import Failure, Mailbox, NodeResult
from itwin_profile.loggers.entries import Tags
from itwin_profile.loggers.mlflow.logger import MLFlowLogger
from itwin_profile.loggers.mlflow.target import MLflowTarget, resolve_target
from itwin_profile.monitor import running_monitor
from itwin_profile.monitor.launched import LaunchedMonitor
from itwin_profile.recording.claims import Launch, this_thread
from itwin_profile.recording.job_id import claim_job, group_of, identify_job
from itwin_profile.recording.layout import new_id
from itwin_profile.recording.rearrange import set_aside
from itwin_profile.sampler.protocol import GPUUse
from itwin_profile.settings import Settings

_MIN_CHECK_PERIOD_S, _MAX_CHECK_PERIOD_S = 0.2, 2.0


def begin_launch(settings: Settings, name: str | None) -> Launch:
    """That of the `run` above this one, unless this one names a job of its own."""
    above = Launch.from_environment()
    if above is not None and name in (None, above.job.name) and settings.job_id in (None, above.job.job_id):
        return above
    env = {key: value for key, value in os.environ.items() if above is None or key not in above.as_environment()}
    identify = partial(identify_job, settings, discover_rank(), None, env, name)
    job = call_within(settings.start_timeout + settings.flush_timeout, identify) or JobIdentity(new_id(), name=name)
    return Launch.begin(job, settings.savedir)


class ScriptSession:
    """One process's monitor, and its notes to the launcher. The root is the process that `run` has started itself."""

    def __init__(self, plan: LaunchConfig, is_root: bool) -> None:
        self._settings, self._is_root = Settings.resolve({}), is_root
        self._pid, self._thread, self._holder = os.getpid(), thread_id(), this_thread()
        self._launch = begin_launch(self._settings, plan.name)
        self._owns_launch = self._launch != Launch.from_environment()
        self._default = MLFlowLogger().target  # Now: the script may change the working directory.
        self._plan, self._owns_mailbox = plan, plan.mailbox is None
        with suppress_and_warn("the best checkpoint will not be reported"):
            self._plan = replace(plan, mailbox=plan.mailbox or tempfile.mkdtemp(prefix="itwin-profile-"))
        self._mailbox = Mailbox(self._plan.mailbox or os.devnull)
        self._lock, self._is_over = RLock(), Event()
        self._monitor: LaunchedMonitor | None = None
        self._joiner: RunJoiner | None = None
        self._is_training = self._has_child_ranks = False
        self._first_world_size = launcher_rank().world_size
        self._open_runs: dict[str, MLflowTarget] = {}
        with suppress_and_warn("MLflow gets the samples only when the script ends"):
            Thread(self._watch)

    def measure(self, rank: Rank | None, is_training: bool) -> None:
        """Measure as `rank` from now on. With None, the rank stays."""
        with self._lock:
            monitor = self._monitor
            is_measured_by_script = running_monitor() not in (None, monitor)
            if self._is_over.is_set() or is_measured_by_script or (rank is None and self._is_training):
                return
            rank = rank or (monitor.rank if monitor else discover_rank())
            rank = replace(rank, multi_node=False) if self._plan.is_on_one_machine else rank
            stays = monitor is not None and _place(monitor.rank) == _place(rank)
            job = self._claim(rank, keeps_claim=stays) if is_training else self._launch.job
            if monitor is None or not stays or monitor.job.job_id != job.job_id:
                # A script that starts its own ranks, as Lightning does, has been rank 0 of this job all along.
                before = monitor and (monitor.job.job_id, monitor.rank.global_rank)
                self._pause(keeps_recording=self._is_root and before == (job.job_id, rank.global_rank))
                self._start(rank, job)
            self._is_training = is_training
            self._has_child_ranks |= rank.world_size > self._first_world_size
            if is_training and not self._is_root:
                self._mailbox.post_busy(True)
            self._export()

    def hand_over(self) -> None:
        """The script is about to start ranks of its own."""
        with self._lock:
            self._pause()
            self._release()
            self._export()

    def open_run(self, run_id: str) -> None:
        with self._lock:
            if (target := resolve_target(None, Rank())) is not None:
                self._open_runs[run_id] = target
                self._tell_of(target, is_open=True)
                self._export()

    def close_run(self, run_id: str) -> None:
        with self._lock:
            if (target := self._open_runs.pop(run_id, None)) is not None:
                self._tell_of(target, is_open=False)
                self._export()

    def end(self, ending: Exit) -> None:
        if os.getpid() != self._pid or self._is_over.is_set():  # The script has forked.
            return
        self._is_over.set()
        if self._is_root and ending.code:
            message = f"rank {discover_rank().global_rank} {ending.account}"
            self._mailbox.post_failure(Failure(int(os.environ.get("GROUP_RANK", 0)), ending.code, message, time.time()))
        elif self._is_root:
            self._mailbox.post_success()
        with suppress_and_warn("the job's last steps failed"), self._lock:
            self._finalize(failed=ending.code != 0)
        self._mailbox.post_busy(False)
        with suppress_and_log("cannot clear up"):
            self._clear_up(failed=ending.code != 0)

    def _claim(self, rank: Rank, keeps_claim: bool) -> JobIdentity:
        if not keeps_claim:
            self._release()
        own = self._monitor.job if keeps_claim and self._is_training and self._monitor else None
        claim = partial(claim_job, self._launch, rank, holder=self._holder, claimed=own)
        return call_within(self._settings.start_timeout + self._settings.flush_timeout, claim) or self._launch.job

    def _release(self) -> None:
        if self._is_training:
            call_within(self._settings.start_timeout, partial(self._launch.release, self._holder))
        self._is_training = False

    def _start(self, rank: Rank, job: JobIdentity) -> None:
        self._mailbox.post_job_folder(Path(self._settings.savedir, job.job_id))
        self._monitor, self._started_at = LaunchedMonitor(self._settings, rank, job, self._thread), time.monotonic()
        self._monitor.start()
        self._joiner = RunJoiner(self._monitor, self._default)
        if not self._owns_launch or self._open_runs:
            call_within(1.0, partial(self._joiner.recall, self._launch.first_stream_id))
        above = self._plan.open_run if rank.world_size > 1 else None
        for target in [MLflowTarget.from_json(above)] if above else self._open_runs.values():
            self._tell_of(target, is_open=True)

    def _pause(self, keeps_recording: bool = False) -> None:
        if (monitor := self._monitor) is None:
            return
        self._monitor = self._joiner = None
        monitor.is_quiet = True  # Its closing line would read as the job's result.
        is_kept = monitor.gpu_use >= GPUUse.BY_DESCENDANT or not monitor.runs.withdraw() or keeps_recording
        monitor.stop()
        if not is_kept and monitor.files is not None:
            call_within(self._settings.start_timeout, partial(set_aside, monitor.files))

    def _tell_of(self, target: MLflowTarget, is_open: bool) -> None:
        """Of several ranks, only rank 0's runs are the job's."""
        if (monitor := self._monitor) is not None and monitor.rank.global_rank == 0:
            own = target if monitor.rank.world_size == 1 else target.for_all_ranks()
            (monitor.runs.open if is_open else monitor.runs.close)(own)

    def _export(self) -> None:
        """Tell the processes that the script starts, and the monitors that it makes, where they are."""
        rank, launch = launcher_rank(), self._launch
        open_run = next((each.to_json() for each in reversed(self._open_runs.values())), None)
        plan = replace(self._plan, launcher_rank=_place(rank), measured_pid=self._pid, open_run=open_run)
        nearest_job = self._monitor.job if self._monitor else None
        launch = replace(launch, measured=(*launch.measured, self._holder), nearest_job=nearest_job)
        savedir = settings_as_environment({"savedir": self._settings.savedir})
        os.environ.update({**plan.as_environment(), **launch.as_environment(), **savedir})

    def _watch(self) -> None:
        began_at, period_s = time.monotonic(), _MIN_CHECK_PERIOD_S
        while not self._is_over.wait(period_s):
            with suppress_and_log("cannot follow the script"):  # A module that it is importing is half there.
                self._check()
            period_s = min(max((time.monotonic() - began_at) / 20, _MIN_CHECK_PERIOD_S), _MAX_CHECK_PERIOD_S)

    def _check(self) -> None:
        """It holds no lock while it reads the disk, which may hang."""
        if (monitor := self._monitor) is None:
            return
        if not self._is_training:
            group = group_of(monitor.rank) if monitor.rank.world_size > 1 else self._holder
            is_taken = any(each.group != group for each in self._launch.held_claims())
            is_old = time.monotonic() - self._started_at > JOIN_TIMEOUT_S
            trains = monitor.has_had_inner or monitor.gpu_use == GPUUse.BY_ITSELF
            if trains or (is_old and monitor.gpu_use and not is_taken):
                self.measure(None, is_training=True)
            elif is_taken:
                with self._lock:
                    if not self._is_training and not self._is_over.is_set():
                        self.hand_over()
        if (joiner := self._joiner) is not None and (self._is_root or self._is_training):
            joiner.check()

    def _finalize(self, failed: bool) -> None:
        if (monitor := self._monitor) is None or self._joiner is None:
            return
        is_kept = self._is_root or self._is_training or monitor.has_had_inner or monitor.gpu_use >= GPUUse.BY_DESCENDANT
        is_taken = not self._is_training and call_within(1.0, partial(self._is_launcher_of, monitor))
        if is_taken or not is_kept:
            return self._pause()
        wait_s = 0.5 if failed else self._settings.finish_timeout + 1
        call_within(wait_s, partial(self._joiner.finalize, failed))
        monitor.stop(failed)
        if monitor.rank.local_rank == 0 and monitor.job_folder and (result := self._mailbox.result) is not None:
            _log_result(result, monitor.job_folder, monitor.rank.global_rank)
        monitor.finish()
        return self._release()

    def _is_launcher_of(self, monitor: LaunchedMonitor) -> bool:
        """Whether ranks have come and gone below the root since the last check."""
        return self._owns_launch and not monitor.has_had_inner and bool(self._launch.claims())

    def _clear_up(self, failed: bool) -> None:
        if self._is_root and self._has_child_ranks and not failed:  # Lightning does not wait for them.
            self._mailbox.wait_for_busy_ranks(self._settings.flush_timeout + self._settings.finish_timeout)
        if self._owns_mailbox and self._plan.mailbox is not None:
            if (result := self._mailbox.result) is not None:
                warn(str(result))
            shutil.rmtree(self._plan.mailbox, ignore_errors=True)
        if self._owns_launch:
            call_within(1.0, partial(shutil.rmtree, self._launch.folder, ignore_errors=True))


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
    start, prefix = streams[-1].start, f"node_{result.node_rank}/" if result.node_rank else ""
    facts = {name: getattr(result, name) for name in ("monitor", "best_model_score", "best_model_path")}
    log = TrainerLog(target, start.settings, start.rank, start.job, start.strategy, warn)
    log.write(Tags({prefix + name: str(value) for name, value in facts.items() if value is not None}, on_job_too=True))
    log.close(failed=False)
    log.end_uploads(is_waiting=False)
