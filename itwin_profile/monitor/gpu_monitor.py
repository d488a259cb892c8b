"""`GPUMonitor`: the user's handle on a span of a measured call."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.backends.registry import check_backend
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.loggers.mlflow.target import other_loggers, resolve_target
from itwin_profile.monitor.local_loggers import OnCollect
from itwin_profile.monitor.measured_call import MeasuredCall, running_call
from itwin_profile.settings import Settings

if TYPE_CHECKING:
    from itwin_profile.analysis.results import Summary


class GPUMonitor:
    """Measures this rank's GPUs around any code, as a context manager or between `start` and `stop`.

    With no `logger`, samples go to the active MLflow run if there is one, else to the recording alone.
    `on_collect` gets each interval's means, minima and maxima, until it returns False.
    `run_id` and `parent_run_id` name a worker run and a job run that exist already. `rank`, `strategy`, `job`
    and `resolved_settings` are for frameworks that know these already. `settings` are in docs/settings.md.

    Inside another monitor it starts no second sampler: its loggers join the outer one, and its `summary`
    is of its own span. So is what it gives an MLflow run of its own.
    """

    is_quiet = False  # True keeps the result from being printed.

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
        if on_collect is not None and not callable(on_collect):
            raise ConfigError(f"on_collect must be a function, not {on_collect!r}")
        self._logger, self._on_collect, self._run_ids = logger, on_collect, (run_id, parent_run_id)
        self._given_rank, self._strategy, self._job = rank, strategy, job
        self.rank: Rank = rank or Rank()  # settled by `start`
        self._call: MeasuredCall | None = None
        self._edges_s: list[float] = []  # of its span; empty where that is the whole call
        self._summary: Summary | None = None
        self._is_running = False

    def __enter__(self) -> "GPUMonitor":
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(failed=error is not None and not (isinstance(error, SystemExit) and not error.code))

    def start(self) -> "GPUMonitor":
        """Returns once the sampler has its first reading, or after `start_timeout`."""
        if self._is_running:
            raise ProfileError("this GPUMonitor is running already")
        outer = running_call()
        call = outer or MeasuredCall(self.settings, self._given_rank or discover_rank(), self._job, self._strategy)
        self._call, self.rank, self._summary = call, call.rank, None
        self._target = resolve_target(self._logger, self.rank, *self._run_ids)
        self._edges_s = [outer.mark()] if outer else []
        call.attach_loggers(self._logger)
        self._stop_collecting = call.collect_for(self._on_collect)
        if outer is None:
            if self._target is not None:
                call.give_target(self._target)
            call.start()
        else:
            call.note_training()
            if self._target is not None:
                call.runs.open(self._target)
        self._is_running = True
        return self

    def attach(self, logger: Any = None, run_id: str | None = None, parent_run_id: str | None = None) -> None:
        """Deliver the whole call, from its start, to more loggers. Of several MLflow runs, the first counts."""
        if target := resolve_target(logger, self.rank, run_id, parent_run_id):
            self._started().give_target(target)
        self._started().attach_loggers(logger)

    def stop(self, failed: bool = False) -> None:
        """Returns once the last samples are delivered, or after `flush_timeout`."""
        if not self._is_running:
            return
        self._is_running, call = False, self._started()
        if not self._edges_s:
            return call.stop("raised" if failed else "returned", self.is_quiet)
        self._edges_s.append(call.mark())
        self._stop_collecting()
        if self._target is not None:
            call.runs.close(self._target)
        return None

    def finish(self) -> None:
        """Upload the recording and write the job's totals and report now, and not at interpreter exit."""
        if self._call is not None and not self._edges_s:
            self._call.finish()

    @property
    def has_tracker(self) -> bool:
        """Whether the samples have a place in MLflow."""
        return self._call is not None and self._call.runs.target is not None

    @property
    def job_folder(self) -> Path | None:
        """Where the recording is. None until the monitor has started."""
        return self._call.job_folder if self._call else None

    @property
    def summary(self) -> "Summary":
        """This rank's figures for this span; so far, while it runs. `itwin-profile summary` has the whole job's."""
        from itwin_profile.analysis.one_call import summarize_call
        from itwin_profile.views.shown import shown

        call = self._started()
        if call.job_folder is None or call.call_id is None:
            raise ProfileError("nothing was recorded")
        if self._summary is not None:
            return self._summary
        edges_s = [*self._edges_s, call.mark()] if len(self._edges_s) == 1 else self._edges_s
        summary = shown(summarize_call(call.job_folder, self.rank.global_rank, call.call_id, edges_s))
        if not self._is_running:
            self._summary = summary
        return summary

    def _started(self) -> MeasuredCall:
        if self._call is None:
            raise ProfileError("this GPUMonitor has not been started")
        return self._call
