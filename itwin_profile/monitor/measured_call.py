"""`MeasuredCall`: one sampler for one stretch of one process, with the loggers that it feeds."""

import os
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from itwin_profile.common.exiting import ExitStage, at_exit, cancel_at_exit
from itwin_profile.common.launch import Launch, announce_measured
from itwin_profile.common.log import Warn, WarnOnce, warn
from itwin_profile.common.ranks import JobIdentity, Rank, is_ray_worker
from itwin_profile.common.retry import FailurePolicy
from itwin_profile.common.threads import sleep, thread_id
from itwin_profile.delivery.exporters import TRACKER, LoggerExporter
from itwin_profile.delivery.pending import PendingJob
from itwin_profile.delivery.worker import FAILED_RANK_WAIT_S, ExportWorker, flush, sync_notice
from itwin_profile.hooks.sigterm import hold_sigterm
from itwin_profile.loggers.mlflow.target import MLflowTarget, other_loggers
from itwin_profile.monitor import finalizer
from itwin_profile.monitor.local_loggers import CollectLogger, OnCollect, RelayQueue, pickle_for_sampler
from itwin_profile.monitor.observer import TrainerObserver
from itwin_profile.monitor.runs import ScriptRuns
from itwin_profile.monitor.supervisor import Supervisor
from itwin_profile.recording.events import CALL, OUTSIDE, SCRIPT
from itwin_profile.recording.job_id import identify_job
from itwin_profile.recording.layout import new_id
from itwin_profile.sampler.protocol import COLLECTOR, Attach, SamplerConfig
from itwin_profile.settings import DEMO_BACKEND, Settings

_LOCAL_FLUSH_MARGIN_S = 0.2  # for the last entries that the sampler has sent back

_running: dict[int, "MeasuredCall"] = {}  # by the training thread
_unstopped: set["MeasuredCall"] = set()  # also those that are stopping
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_unstopped.clear)


def running_call() -> "MeasuredCall | None":
    """The measured call that this thread is inside."""
    return _running.get(thread_id())


def _stop_all_as_killed() -> None:
    for call in list(_unstopped):
        call.stop("killed")
    while _unstopped:  # The training thread is already inside `stop`; wait for it.
        sleep(0.05)
    finalizer.finalize()


class MeasuredCall:
    """`GPUMonitor` makes one around the user's code, and `run` one for each process.

    With `tree`, it measures that process and its children from outside, and so sees no stack and no steps.
    """

    def __init__(
        self,
        settings: Settings,
        rank: Rank,
        job: JobIdentity | None = None,
        strategy: str | None = None,
        *,
        subject: str = CALL,
        tree: int | None = None,
        launch: Launch | None = None,
        launcher_pid: int | None = None,
        training_thread: int | None = None,
        find_default_target: Callable[[], MLflowTarget | None] | None = None,
        say: Warn = warn,
    ) -> None:
        if tree is not None:
            settings, strategy = replace(settings, idle_causes=False, auto_steps=False, cuda_events=False), OUTSIDE
        self.settings, self.rank, self.job = settings, rank, job
        self._strategy, self._subject, self._tree = strategy or rank.strategy, subject, tree
        self._launch, self._launcher_pid = launch or Launch.from_environment(), launcher_pid
        self._pid, self._thread_id = os.getpid(), training_thread or thread_id()
        self._warn = WarnOnce(say if rank.world_size == 1 else lambda text: say(f"rank {rank.global_rank}: {text}"))
        self.observer = TrainerObserver(settings, rank, subject, self._thread_id)
        self.runs = ScriptRuns(self._thread_id, self.observer.add_run_edge, find_default_target)
        self._supervisor = Supervisor(settings, self._configure, self.observer, self.runs, self._warn)
        self._loggers: list[Any] = []
        self._loggers_of_totals: list[bytes] = []  # pickled
        self._workers: list[ExportWorker] = []  # of the destinations that stay in this process
        self._is_running = False
        self.has_handed_over = False  # whether its sampler finalizes the job

    def start(self) -> None:
        """Returns once the sampler has its first reading, or after `start_timeout`."""
        self._is_running = True
        _running[self._thread_id] = self
        _unstopped.add(self)
        at_exit(ExitStage.STOP_CALL, self.stop)
        finalizer.postpone()
        try:
            self.observer.install(self._warn)
            if self.settings.backend == DEMO_BACKEND and self._tree is None:
                from itwin_profile.monitor.demo_load import start_demo_load

                start_demo_load(self._thread_id, lambda: self._supervisor.is_abandoned)
            self._supervisor.start()
            if self._tree is None:
                hold_sigterm(_stop_all_as_killed)
        except (RuntimeError, OSError) as error:  # The process can have no more threads, or open no more files.
            self._warn(f"cannot monitor ({error}); training goes on")
        except BaseException:
            self.stop("raised")
            raise

    def stop(
        self, outcome: str = "returned", is_quiet: bool = False, finalizes: bool = True, is_hurried: bool = False
    ) -> None:
        """Returns once the last samples are delivered, or after `flush_timeout`.

        A process that `is_hurried` does not wait, and its sampler does the rest. So does a rank that has failed, since
        the others hold their GPUs until it exits.
        """
        if not self._is_running or self._pid != os.getpid():
            return
        self._is_running = False
        holds_up_others = outcome == "raised" and self.rank.world_size > 1 and self._tree is None
        self.has_handed_over = is_hurried or holds_up_others
        try:
            self._report(self._stop_sampling(outcome, self.has_handed_over), is_quiet)
            if finalizes and not self.has_handed_over:
                self.finalize_later(outcome, prints_result=self.rank.global_rank == 0 and not is_quiet)
        finally:
            _unstopped.discard(self)
        if is_ray_worker():  # Ray kills it, and its children, as soon as the function returns.
            self.finish()

    def finalize_later(
        self, outcome: str, prints_result: bool, folder: Path | None = None, other_ranks: Collection[int] = ()
    ) -> None:
        """Queue the job. A command gives the `other_ranks` below it, and their `folder` if that is not its own."""
        config, done, target = self._supervisor.config, self._supervisor.done, self.runs.target
        if config is None or (folder := folder or self.job_folder) is None:
            return
        reason = target and target.early_reason_to_only_record(self.settings, self.rank)
        if reason and self.rank.local_rank == 0 and self._subject != SCRIPT:
            self._warn(sync_notice(reason, folder))
        uri = target.tracking_uri if target and not reason else None
        if uri or (done and prints_result):
            ranks = frozenset([self.rank.global_rank, *other_ranks])
            # A sampler that was cut off has not recorded the call's end.
            unended = {} if done else {(self.rank.global_rank, config.call_id): outcome}
            timeout_s, is_below_command = self.settings.finish_timeout, self._subject == SCRIPT
            finalizer.finalize_later(
                PendingJob(
                    folder, ranks, uri, timeout_s, unended, prints_result, is_below_command, self._loggers_of_totals
                )
            )

    def finish(self) -> None:
        """Finalize the job now, and not at interpreter exit."""
        if self.job_folder is not None:
            finalizer.finalize(self.job_folder)

    @property
    def job_folder(self) -> Path | None:
        """Where the recording is. None until the job has an id."""
        if (done := self._supervisor.done) is not None:
            return done.job_folder
        config = self._supervisor.config
        return Path(self.settings.savedir, config.job.job_id) if config else None

    @property
    def call_id(self) -> str | None:
        return self._supervisor.config.call_id if self._supervisor.config else None

    def mark(self) -> float:
        """Make now an edge of a span. Returns the time since the call began."""
        return self.observer.mark() - self._supervisor.begin.at

    def note_training(self) -> None:
        if self.observer.training_since is None and self._subject != CALL:
            self.observer.training_since = time.monotonic()

    def give_target(self, target: MLflowTarget) -> None:
        self.runs.give(target)
        self._supervisor.wake()

    def attach_loggers(self, logger: Any) -> None:
        """Deliver the whole call, from its start, to each member of a `LoggersCollection` that is not for MLflow."""
        for member in other_loggers(logger, self.rank):
            if not any(member is known for known in self._loggers):
                self._attach_logger(member)

    def collect_for(self, on_collect: OnCollect | None) -> Callable[[], None]:
        """Returns a function that ends the calls."""
        if on_collect is None:
            return lambda: None
        interval_s, queue = self.settings.probing_interval, RelayQueue()
        return self._feed_here(COLLECTOR, CollectLogger(on_collect, interval_s, queue), queue, min(interval_s / 2, 0.1))

    def _configure(self) -> SamplerConfig:
        launch_key = self._launch.key if self._launch else None
        if launch_key and self._tree is None:
            announce_measured(launch_key, os.getpid())
        job_run_id = self.runs.target.job_run_id(self.rank) if self.runs.target else None
        return SamplerConfig(
            self.settings,
            self.rank,
            self.job or identify_job(self.settings, self.rank, job_run_id),
            new_id(),
            os.getpid(),
            self._strategy,
            tree=self._tree,
            subject=self._subject,
            launch_key=launch_key,
            launcher_pid=self._launcher_pid,
            visibility=self.observer.torch_devices.visibility,
        )

    def _stop_sampling(self, outcome: str, hands_over: bool) -> list[str]:
        """Returns the destinations that did not get everything."""
        _running.pop(self._thread_id, None)
        cancel_at_exit(self.stop)
        if outcome != "killed":
            self.runs.close_all()
        deadline = time.monotonic() + (FAILED_RANK_WAIT_S if hands_over else self.settings.flush_timeout)
        self._supervisor.stop(outcome, hands_over)
        late = flush(self._workers, outcome, deadline + _LOCAL_FLUSH_MARGIN_S - time.monotonic())
        return late + (self._supervisor.done.undelivered if self._supervisor.done else [])

    def _report(self, undelivered: list[str], is_quiet: bool) -> None:
        if (done := self._supervisor.done) and self.rank.global_rank == 0 and not is_quiet:
            is_whole = self._subject == CALL and self.rank.world_size == 1  # Else the closing lines give the total.
            self._warn(f"{done.brief}; " * is_whole + f"recorded in {done.job_folder}")
        if others := [name for name in undelivered if name != TRACKER]:
            self._warn(f"{', '.join(others)} did not get every sample; the recording has them")

    def _attach_logger(self, logger: Any) -> None:
        name = type(logger).__name__
        if namesakes := sum(type(known).__name__ == name for known in self._loggers):
            name += f" {namesakes + 1}"
        self._loggers.append(logger)
        if (pickled := pickle_for_sampler(logger)) is not None:
            self._supervisor.attach(Attach(name, pickled))
            if logger.takes_job_totals and self.rank.global_rank == 0 and self.rank.world_size > 1:
                self._loggers_of_totals.append(pickled)
        else:
            self._feed_here(name, logger, RelayQueue(), min(self.settings.logged_interval_s, 1.0))

    def _feed_here(self, name: str, logger: Any, queue: RelayQueue, period_s: float) -> Callable[[], None]:
        """Feed a logger on a thread that it may block as it likes. Returns a function that ends that."""
        policy, rank, prefix = FailurePolicy(name, self._warn), self.rank.global_rank, self.settings.metric_prefix
        exporter = LoggerExporter(
            queue.entries, lambda: logger, rank, lambda: getattr(self.job_folder, "name", ""), policy, prefix
        )
        try:
            self._workers.append(worker := ExportWorker(exporter, period_s, policy))
        except RuntimeError as error:  # No thread can be started.
            policy.skip("the samples", error)
            return lambda: None
        self._supervisor.attach(Attach(name, None), queue.put)

        def detach() -> None:
            self._supervisor.detach(name, queue.put)
            worker.end("returned")

        return detach
