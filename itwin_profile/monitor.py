"""`GPUMonitor`, the trainer's handle on one sampler. Every entry point goes through it."""

import os
import threading
import time
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.backends.registry import check_backend
from itwin_profile.delivery.routing import backlog_notice, reason_to_only_record, route, sync_command
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.jobs import identify_job
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.entries import Entry
from itwin_profile.loggers.mlflow import MLFlowLogger
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.messages import COLLECTOR, TRACKER, Attach
from itwin_profile.notices import Once, say
from itwin_profile.ranks import JobIdentity, Rank, discover_rank
from itwin_profile.settings import Settings
from itwin_profile.supervision import finisher
from itwin_profile.supervision.collector import Collector, OnCollect
from itwin_profile.supervision.destinations import LocalFeeder, pickle_for_sampler
from itwin_profile.supervision.supervisor import Supervisor

if TYPE_CHECKING:
    from itwin_profile.analysis.results import Summary

_running: dict[int, "GPUMonitor"] = {}  # by the thread that started each
os.register_at_fork(after_in_child=_running.clear)


def running_monitor() -> "GPUMonitor | None":
    """The monitor that this thread is inside."""
    return _running.get(threading.get_ident())


class GPUMonitor:
    """Measures this rank's GPUs around any code, as a context manager or between `start` and `stop`.

    With no `logger`, samples go to the active MLflow run if there is one, else to the recording alone.
    `on_collect` gets each interval's means, minima and maxima, until it returns False.
    `run_id` and `parent_run_id` name a worker run and a job run that exist already. `rank`, `strategy`
    and `job` are for frameworks that know better than the environment. `settings` are in docs/settings.md.

    Inside another monitor it starts no second sampler: its loggers join the outer one.
    """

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
        **settings: Any,
    ) -> None:
        self.settings = Settings.resolve(settings)
        check_backend(self.settings)
        route(logger, Rank())  # Refuses what is no logger.
        self._logger, self._run_ids = logger, (run_id, parent_run_id)
        if on_collect is not None and not callable(on_collect):
            raise ConfigError(f"on_collect must be a function, not {on_collect!r}")
        self._on_collect = on_collect
        self._given_rank, self._strategy, self._job = rank, strategy, job
        self._supervisor: Supervisor | None = None
        self._outer: GPUMonitor | None = None
        self._is_running = False
        self.rank: Rank = rank or Rank()  # settled by `start`

    def __enter__(self) -> "GPUMonitor":
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(failed=error is not None and not (isinstance(error, SystemExit) and not error.code))

    def start(self) -> "GPUMonitor":
        """Returns once the sampler has its first reading, or after `start_timeout`."""
        if self._is_running:
            raise ProfileError("this GPUMonitor is running already")
        self._is_running, self._outer = True, running_monitor()
        if self._outer is not None:
            self.rank = self._outer.rank
            self._outer.attach(self._logger, *self._run_ids)
            self._outer._collect_for(self._on_collect)
            return self
        rank = self.rank = self._given_rank or discover_rank()
        self._notify = Once(say if rank.world_size == 1 else lambda text: say(f"rank {rank.global_rank}: {text}"))
        self._target: MLflowTarget | None = None
        self._loggers: list[Any] = []
        self._feeders: list[LocalFeeder | Collector] = []
        self._summary: Summary | None = None
        self._supervisor = Supervisor(
            self.settings, rank, self._strategy or rank.strategy, self._identify, self._notify
        )
        self._job_run_id: str | None = None
        self.attach(self._logger, *self._run_ids)
        self._collect_for(self._on_collect)
        self._pid, self._thread_id = os.getpid(), threading.get_ident()
        _running[self._thread_id] = self
        self._at_exit = Finalize(None, self.stop, exitpriority=20)
        finisher.postpone()
        try:
            self._supervisor.start()
        except RuntimeError as error:  # No thread can be started.
            self._notify(f"cannot monitor ({error}); training goes on")
        except BaseException:
            self.stop(failed=True)
            raise
        return self

    def attach(self, logger: Any = None, run_id: str | None = None, parent_run_id: str | None = None) -> None:
        """Deliver the whole call, from its start, to more loggers. Of several MLflow runs, the first counts."""
        if self._outer is not None:
            self._outer.attach(logger, run_id, parent_run_id)
            return
        supervisor = self._started()
        target, others = route(logger, self.rank, run_id, parent_run_id)
        if target is not None and self._target is None:
            self._target = target.joining_active_run(self.rank)
            # The active run of one rank among several cannot name the job: the others may not know it.
            self._job_run_id = (self._target if self.rank.world_size == 1 else target).job_run_id(self.rank)
            supervisor.attach(Attach(TRACKER, self._target))
            for each in members(logger):
                if isinstance(each, MLFlowLogger) and self.rank.global_rank == target.first_rank:
                    each.announce()
        for each in others:
            if not any(each is known for known in self._loggers):
                self._attach_logger(supervisor, each)

    def stop(self, failed: bool = False) -> None:
        """Returns once the last samples and the rank's total are delivered, or after `flush_timeout`."""
        if not self._is_running:
            return
        self._is_running = False
        if self._outer is not None or self._pid != os.getpid():
            return
        supervisor, outcome = self._started(), "raised" if failed else "returned"
        _running.pop(self._thread_id, None)
        self._at_exit.cancel()
        deadline = time.monotonic() + self.settings.flush_timeout
        supervisor.stop(outcome)
        for feeder in self._feeders:
            feeder.courier.end(outcome)
        late = [feeder.courier.name for feeder in self._feeders if not feeder.courier.wait(deadline + 0.2)]
        self._report(late + (supervisor.done.undelivered if supervisor.done else [TRACKER]))

    def finish(self) -> None:
        """Upload the recording and write the job's totals and report now, and not at interpreter exit."""
        if self._outer is None and self.job_folder is not None:
            finisher.finish(self.job_folder)

    @property
    def has_tracker(self) -> bool:
        """Whether the samples have a place in MLflow."""
        return self._outer.has_tracker if self._outer else self._supervisor is not None and self._target is not None

    @property
    def job_folder(self) -> Path | None:
        """Where the recording is. None until the monitor has started."""
        if self._outer is not None:
            return self._outer.job_folder
        if self._supervisor is None or self._supervisor.assignment is None:
            return None
        done = self._supervisor.done
        return done.job_folder if done else Path(self.settings.savedir, self._supervisor.assignment.job.job_id)

    @property
    def summary(self) -> "Summary":
        """This rank's figures for this call; so far, while it runs. `itwin-profile summary` has the whole job's."""
        if self._outer is not None:
            return self._outer.summary
        from itwin_profile.analysis.summary import summarize_call

        assignment, folder = self._started().assignment, self.job_folder
        if assignment is None or folder is None:
            raise ProfileError("nothing was recorded")
        summary = self._summary or summarize_call(folder, self.rank.global_rank, assignment.call_id)
        self._summary = None if self._is_running else summary
        return summary

    def _started(self) -> Supervisor:
        if self._supervisor is None:
            raise ProfileError("this GPUMonitor has not been started")
        return self._supervisor

    def _identify(self) -> JobIdentity:
        if self._job is not None:
            return self._job
        return identify_job(self.settings, self.rank, self._job_run_id)

    def _attach_logger(self, supervisor: Supervisor, logger: Any) -> None:
        namesakes = sum(type(known).__name__ == type(logger).__name__ for known in self._loggers)
        name = type(logger).__name__ + (f" {namesakes + 1}" if namesakes else "")
        self._loggers.append(logger)
        if (pickled := pickle_for_sampler(logger)) is not None:
            supervisor.attach(Attach(name, pickled))
            return
        period_s = min(self.settings.logged_interval_s, 1.0)
        feeder = LocalFeeder(
            name, logger, self.rank.global_rank, lambda: getattr(self.job_folder, "name", ""), period_s, self._notify
        )
        self._feeders.append(feeder)
        supervisor.attach(Attach(name, None), feeder.put)

    def _collect_for(self, on_collect: OnCollect | None) -> None:
        if on_collect is None:
            return
        self._feeders.append(Collector(on_collect, self.settings.probing_interval, self._notify))
        collectors = [feeder for feeder in self._feeders if isinstance(feeder, Collector)]

        def relay(entry: Entry) -> None:
            for collector in collectors:
                collector.put(entry)

        self._started().attach(Attach(COLLECTOR, None), relay)

    def _report(self, undelivered: list[str]) -> None:
        folder, done, target = self.job_folder, self._started().done, self._target
        if folder is None:
            return
        if done and self.rank.global_rank == 0:
            self._notify(f"{done.brief}; recorded in {folder}")
        if others := [name for name in undelivered if name != TRACKER]:
            self._notify(f"{', '.join(others)} did not get every sample; the recording has them")
        if target is None:
            return
        if reason := reason_to_only_record(target, self.settings, self.rank):
            if self.rank.local_rank == 0:
                self._notify(f"only recorded, since {reason}; to deliver: {sync_command(folder)}")
            return
        if is_behind := TRACKER in undelivered:
            self._notify(backlog_notice(folder))
        finisher.finish_later(
            folder, self.rank.global_rank, target.tracking_uri, self.settings.finish_timeout, is_behind
        )
