"""`GPUMonitor`, the trainer's handle on one sampler. Every entry point goes through it."""

import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.backends.registry import check_backend
from itwin_profile.common.log import Warn, WarnOnce, log, warn, warn_once
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank, is_ray_worker
from itwin_profile.common.retry import FailurePolicy
from itwin_profile.common.threads import call_within, sleep, thread_id
from itwin_profile.delivery.exporters import TRACKER, LoggerExporter
from itwin_profile.delivery.worker import FAILED_RANK_WAIT_S, ExportWorker, flush, sync_notice
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.loggers.mlflow.target import MLflowTarget, other_loggers, resolve_target
from itwin_profile.monitor import finalizer
from itwin_profile.monitor.finalizer import PendingJob
from itwin_profile.monitor.local_loggers import CollectLogger, OnCollect, RelayQueue, pickle_for_sampler
from itwin_profile.monitor.runs import RunChoice
from itwin_profile.monitor.supervisor import Supervisor
from itwin_profile.monitor.termination import hold_sigterm
from itwin_profile.recording.claims import Launch, announce_measured, this_thread
from itwin_profile.recording.job_id import identify_job
from itwin_profile.sampler.protocol import COLLECTOR, Attach, ProcessTree, RunEdge, Track
from itwin_profile.settings import DEMO_BACKEND, Settings

if TYPE_CHECKING:
    from itwin_profile.analysis.results import Summary

_running: dict[int, "GPUMonitor"] = {}  # by the thread that started each
_unstopped: set["GPUMonitor"] = set()  # also those that are stopping
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_unstopped.clear)


def running_monitor() -> "GPUMonitor | None":
    """The monitor that this thread is inside."""
    return _running.get(thread_id())


def _stop_all_as_killed() -> None:
    for monitor in list(_unstopped):
        monitor.was_killed = True
        monitor.runs.fall_back()
        monitor.stop()
    while _unstopped:  # The training thread was faster.
        sleep(0.05)
    finalizer.finalize()


class GPUMonitor:
    """Measures this rank's GPUs around any code, as a context manager or between `start` and `stop`.

    With no `logger`, samples go to the active MLflow run if there is one, else to the recording alone.
    `on_collect` gets each interval's means, minima and maxima, until it returns False.
    `run_id` and `parent_run_id` name a worker run and a job run that exist already. `rank`, `strategy`, `job`
    and `resolved_settings` are for frameworks that know these already. `settings` are in docs/settings.md.

    Inside another monitor it starts no second sampler: its loggers join the outer one, and its `summary`
    is of its own span. So is what it gives an MLflow run of its own.
    """

    runs: RunChoice
    is_quiet = False  # True keeps the result from being printed.
    _tree: ProcessTree | None = None

    def __init__(
        self,
        logger: Any = None,
        *,
        on_collect: OnCollect | None = None,
        run_id: str | None = None,
        parent_run_id: str | None = None,
        rank: Rank | None = None,
        strategy: str | None = None,
        job: JobIdentity | None = None,
        resolved_settings: Settings | None = None,
        **settings: Any,
    ) -> None:
        self.settings = resolved_settings or Settings.resolve(settings)
        check_backend(self.settings)
        other_loggers(logger, Rank())  # Refuses what is no logger.
        self._logger, self._run_ids = logger, (run_id, parent_run_id)
        if on_collect is not None and not callable(on_collect):
            raise ConfigError(f"on_collect must be a function, not {on_collect!r}")
        self._on_collect = on_collect
        self._given_rank, self._strategy, self._job = rank, strategy, job
        self._supervisor: Supervisor | None = None
        self._outer: GPUMonitor | None = None
        self._is_running = self.has_had_inner = self.was_killed = False
        self._claimant = ""
        self.rank: Rank = rank or Rank()  # settled by `start`

    def __enter__(self) -> "GPUMonitor":
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(failed=error is not None and not (isinstance(error, SystemExit) and not error.code))

    def start(self) -> "GPUMonitor":
        """Returns once the sampler has its first reading, or after `start_timeout`."""
        if self._is_running:
            raise ProfileError("this GPUMonitor is running already")
        self._is_running, self._outer = True, None if self._tree else running_monitor()
        self._summary: Summary | None = None
        if self._outer is not None:
            self.rank, self._supervisor = self._outer.rank, self._outer._started()
            self._marks = [self._supervisor.mark()]
            self._own_target = resolve_target(self._logger, self.rank, *self._run_ids)
            self._outer.has_had_inner = True
            if self._own_target is not None:
                self._outer.runs.open(self._own_target)
            self._outer._attach_loggers(self._logger)
            self._stop_collecting = self._outer._collect_for(self._on_collect)
            return self
        rank = self.rank = self._given_rank or discover_rank()
        is_silent = self._tree is not None and (not self._tree.guesses or self.settings.backend == DEMO_BACKEND)
        say: Warn = log.debug if is_silent else warn if self._tree is None else warn_once
        self._warn = WarnOnce(say if rank.world_size == 1 else lambda text: say(f"rank {rank.global_rank}: {text}"))
        self._loggers: list[Any] = []
        self._workers: list[ExportWorker] = []  # of the destinations that stay in this process
        strategy = self._strategy or rank.strategy
        self._supervisor = Supervisor(self.settings, rank, strategy, self._identify, self._warn, self._tree)
        self.runs = RunChoice(self._tell)
        self.attach(self._logger, *self._run_ids)
        self._collect_for(self._on_collect)
        self._pid, self._thread_id = os.getpid(), self._training_thread()
        _running[self._thread_id] = self
        _unstopped.add(self)
        self._at_exit = Finalize(None, self.stop, exitpriority=20)
        finalizer.postpone()
        try:
            self._supervisor.start(self._thread_id)
            if self._tree is None:
                hold_sigterm(_stop_all_as_killed)
        except RuntimeError as error:  # No thread can be started.
            self._warn(f"cannot monitor ({error}); training goes on")
        except BaseException:
            self.stop(failed=True)
            raise
        return self

    def attach(self, logger: Any = None, run_id: str | None = None, parent_run_id: str | None = None) -> None:
        """Deliver the whole call, from its start, to more loggers. Of several MLflow runs, the first counts."""
        if self._outer is not None:
            self._outer.attach(logger, run_id, parent_run_id)
            return
        if target := resolve_target(logger, self.rank, run_id, parent_run_id):
            self._started()
            self.runs.choose(target)
        self._attach_loggers(logger)

    def stop(self, failed: bool = False) -> None:
        """Returns once the last samples and the rank's total are delivered, or after `flush_timeout`.

        A rank that has failed does not wait, since the others hold their GPUs until it exits.
        """
        if not self._is_running:
            return
        self._is_running = False
        if self._outer is not None:
            self._marks.append(self._started().mark())
            self._stop_collecting()
            if self._own_target is not None:
                self._outer.runs.close(self._own_target)
        if self._outer is not None or self._pid != os.getpid():
            return
        try:
            self._stop_sampling("killed" if self.was_killed else "raised" if failed else "returned")
        finally:
            _unstopped.discard(self)
        if self._job is None and (launch := Launch.from_environment()):
            call_within(1.0, partial(launch.release, self._claimant))
        if is_ray_worker():  # Ray kills it, and its children, as soon as the function returns.
            self.finish()

    def _stop_sampling(self, outcome: str) -> None:
        supervisor = self._started()
        _running.pop(self._thread_id, None)
        self._at_exit.cancel()
        self.runs.close_all()
        hands_over = outcome == "raised" and self.rank.world_size > 1
        deadline = time.monotonic() + (FAILED_RANK_WAIT_S if hands_over else self.settings.flush_timeout)
        supervisor.stop(outcome, hands_over)
        late = flush(self._workers, outcome, deadline + 0.2 - time.monotonic())
        self._report(late + (supervisor.done.undelivered if supervisor.done else []), outcome, hands_over)

    def finish(self) -> None:
        """Upload the recording and write the job's totals and report now, and not at interpreter exit."""
        if self._outer is None and self.job_folder is not None:
            finalizer.finalize(self.job_folder)

    @property
    def has_tracker(self) -> bool:
        """Whether the samples have a place in MLflow."""
        return self._outer.has_tracker if self._outer else self._target is not None

    @property
    def job_folder(self) -> Path | None:
        """Where the recording is. None until the monitor has started."""
        if self._outer is not None:
            return self._outer.job_folder
        if self._supervisor is None or self._supervisor.config is None:
            return None
        done = self._supervisor.done
        return done.job_folder if done else Path(self.settings.savedir, self._supervisor.config.job.job_id)

    @property
    def summary(self) -> "Summary":
        """This rank's figures for this call; so far, while it runs. `itwin-profile summary` has the whole job's."""
        from itwin_profile.analysis.summary import summarize_call

        supervisor, folder, marks = self._started(), self.job_folder, None
        if supervisor.config is None or folder is None:
            raise ProfileError("nothing was recorded")
        if self._outer is not None:
            first, last = (*self._marks, supervisor.mark()) if self._is_running else self._marks
            marks = {mark.number: mark.at - supervisor.begin.at for mark in (first, last)}
        summary = self._summary or summarize_call(folder, self.rank.global_rank, supervisor.config.call_id, marks)
        self._summary = None if self._is_running else summary
        return summary

    @property
    def _target(self) -> MLflowTarget | None:
        return self.runs.target if self._supervisor else None

    def _training_thread(self) -> int:
        return thread_id()

    def _tell(self, message: Track | RunEdge) -> None:
        self._started().tell(message)

    def _started(self) -> Supervisor:
        if self._supervisor is None:
            raise ProfileError("this GPUMonitor has not been started")
        return self._supervisor

    def _identify(self) -> JobIdentity:
        job_run_id = self._target.job_run_id(self.rank) if self._target else None
        self._claimant = this_thread()
        if self._tree is None and (launch := Launch.from_environment()):
            announce_measured(launch.folder, os.getpid())
        return self._job or identify_job(self.settings, self.rank, job_run_id)

    def _attach_loggers(self, logger: Any) -> None:
        for each in other_loggers(logger, self.rank):
            if not any(each is known for known in self._loggers):
                self._attach_logger(each)

    def _attach_logger(self, logger: Any) -> None:
        namesakes = sum(type(known).__name__ == type(logger).__name__ for known in self._loggers)
        name = type(logger).__name__ + (f" {namesakes + 1}" if namesakes else "")
        self._loggers.append(logger)
        if (pickled := pickle_for_sampler(logger)) is not None:
            self._started().attach(Attach(name, pickled))
        else:
            self._feed_here(name, logger, RelayQueue(), min(self.settings.logged_interval_s, 1.0))

    def _collect_for(self, on_collect: OnCollect | None) -> Callable[[], None]:
        """Returns a function that ends the calls."""
        if on_collect is None:
            return lambda: None
        interval_s, queue = self.settings.probing_interval, RelayQueue()
        return self._feed_here(COLLECTOR, CollectLogger(on_collect, interval_s, queue), queue, min(interval_s / 2, 0.1))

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
        self._started().attach(Attach(name, None), queue.put)

        def detach() -> None:
            self._started().detach(name, queue.put)
            worker.end("returned")

        return detach

    def _report(self, undelivered: list[str], outcome: str, has_handed_over: bool) -> None:
        folder, done, target = self.job_folder, self._started().done, self._target
        if folder is None:
            return
        prints_result = self.rank.global_rank == 0 and not self.is_quiet
        if done and prints_result:
            self._warn(f"{done.brief}; recorded in {folder}")
        if others := [name for name in undelivered if name != TRACKER]:
            self._warn(f"{', '.join(others)} did not get every sample; the recording has them")
        if has_handed_over:
            return
        reason = target and target.reason_to_only_record(self.settings, self.rank)
        if reason and self.rank.local_rank == 0:
            self._warn(sync_notice(reason, folder))
        if (uri := target.tracking_uri if target and not reason else None) or (done and prints_result):
            # A sampler that was cut off has not recorded the call's end.
            unended = {} if done or not (config := self._started().config) else {config.call_id: outcome}
            timeout_s = self.settings.finish_timeout
            finalizer.finalize_later(PendingJob(folder, self.rank.global_rank, uri, timeout_s, unended, prints_result))
