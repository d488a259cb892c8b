"""What the callbacks share: a `GPUMonitor` and its phases, driven by hooks that must never raise."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from itwin_profile.integrations import briefing
from itwin_profile.integrations.briefing import Briefing
from itwin_profile.integrations.trackers import MLflowPlace, Outlet, Trackers
from itwin_profile.jobs import identify_job
from itwin_profile.loggers.base import DEFAULT_EXPERIMENT
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow import MLFlowLogger
from itwin_profile.monitor import GPUMonitor, running_monitor
from itwin_profile.notices import Once
from itwin_profile.phases import phase
from itwin_profile.ranks import JobIdentity, Rank
from itwin_profile.recording.layout import new_id
from itwin_profile.redaction import describe
from itwin_profile.settings import Settings

# Set by `itwin-profile run`, which promises a run in MLflow, for the ranks that Lightning launches.
MAKE_RUN_VARIABLE = "_ITWIN_PROFILE_MAKE_RUN"
Function = TypeVar("Function", bound=Callable[..., None])

notify = Once()
# An outer monitor spans fit and test, and must not feed the same folder twice.
_outlets_of: WeakKeyDictionary[GPUMonitor, set[Outlet]] = WeakKeyDictionary()


@contextmanager
def tolerating(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notify(f"{consequence} ({describe(error)}); training goes on")


def harmless(hook: Function) -> Function:
    """For a callback's hooks."""

    @functools.wraps(hook)
    def guarded(*args: Any, **kwargs: Any) -> None:
        with tolerating(f"the callback's {hook.__name__} failed"):
            hook(*args, **kwargs)

    return cast(Function, guarded)


def spelling_out_settings(init: Function) -> Function:
    """Show `**settings` as the parameters that it stands for, which is how LightningCLI learns them."""
    *named, _ = inspect.signature(init).parameters.values()
    settings = [
        inspect.Parameter(
            each.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=cast(Any, each.type) | None
        )
        for each in fields(Settings)
    ]
    init.__signature__ = inspect.Signature([*named, *settings])  # type: ignore[attr-defined]
    return init


def has_seen_a_trainer(monitor: GPUMonitor) -> bool:
    return monitor in _outlets_of


def default_mlflow_place() -> MLflowPlace:
    """For a script that opens no run."""
    experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
    return MLflowPlace(MLFlowLogger().tracking_uri, os.environ.get("MLFLOW_RUN_ID") or None, experiment)


class Watch:
    """All the calls that one callback measures, such as a fit and then a test, add to one job."""

    def __init__(self, logger: Any, settings: dict[str, Any]) -> None:
        GPUMonitor(logger, **settings)  # Refuses what is wrong before training starts.
        self.monitor: GPUMonitor | None = None
        self.is_running = False
        self._logger, self._settings = logger, settings
        self._phases: dict[str, phase] = {}
        self._job: JobIdentity | None = None
        self._maker_pid, self._job_of_children = os.getpid(), JobIdentity(new_id())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "monitor": None, "is_running": False, "_phases": {}}

    def start(
        self,
        rank: Rank,
        strategy: str | None,
        find_trackers: Callable[[], Trackers],
        own_tracking_uri: str | None = None,
        relays: Sequence[Any] = (),
    ) -> None:
        """Call it on every rank. `find_trackers` is asked on rank 0 alone."""
        self.stop(failed=True)
        outer = running_monitor()
        agreed = self._agree(rank, outer, find_trackers, own_tracking_uri)
        place, loggers = agreed.trackers.mlflow, [*members(self._logger), *relays]
        fed = set() if outer is None else _outlets_of.setdefault(outer, set())
        for outlet in set(agreed.trackers.outlets) - fed:
            with tolerating(f"GPU metrics do not go to {outlet.kind}"):
                loggers.append(outlet.logger())
                fed.add(outlet)
        run_id, parent_run_id = place.run_ids(rank) if place else (None, None)
        self.monitor = GPUMonitor(
            [*loggers, place.logger()] if place else loggers,
            run_id=run_id,
            parent_run_id=parent_run_id,
            rank=rank,
            strategy=strategy if rank.world_size > 1 else None,
            job=agreed.job,
            **self._settings,
        )
        self.is_running = True
        self.monitor.start()
        if outer is None:
            _outlets_of[self.monitor] = fed

    def stop(self, failed: bool = False) -> None:
        """After a failure the slow finishing is left for later, so that the error shows first."""
        for name in reversed(list(self._phases)):
            self.leave(name)
        if self.is_running and self.monitor is not None:
            self.is_running = False
            self.monitor.stop(failed)
            if not failed:
                self.monitor.finish()

    def enter(self, name: str) -> None:
        if name not in self._phases:
            self._phases[name] = phase(name)
            self._phases[name].__enter__()

    def leave(self, name: str) -> None:
        if (entered := self._phases.pop(name, None)) is not None:
            entered.__exit__()

    def _agree(
        self, rank: Rank, outer: GPUMonitor | None, find_trackers: Callable[[], Trackers], own_tracking_uri: str | None
    ) -> Briefing:
        if rank.global_rank > 0:
            if (told := briefing.receive(own_tracking_uri)) is not None:
                return told
            notify(f"rank {rank.global_rank} did not learn the trainer's loggers from rank 0, and only records")
            return Briefing(self._identify(rank, outer, None), Trackers())
        trackers = find_trackers()
        if any(isinstance(each, MLFlowLogger) for each in members(self._logger)):
            trackers = replace(trackers, mlflow=None)
        elif trackers.mlflow is None:
            must_make_run = outer is None and MAKE_RUN_VARIABLE in os.environ
            place = MLflowPlace.of_active_run() or (default_mlflow_place() if must_make_run else None)
            trackers = replace(trackers, mlflow=place)
        job_run_id = trackers.mlflow.run_id if trackers.mlflow else None
        decided = Briefing(self._identify(rank, outer, job_run_id), trackers)
        if rank.world_size > 1:
            briefing.give(decided)
        return decided

    def _identify(self, rank: Rank, outer: GPUMonitor | None, job_run_id: str | None) -> JobIdentity:
        if outer is not None and outer.job_folder is not None:
            return JobIdentity(outer.job_folder.name)
        settings = Settings.resolve(self._settings)
        if settings.job_id or job_run_id:
            return identify_job(settings, rank, job_run_id)
        is_spawned = rank.world_size > 1 and os.getppid() == self._maker_pid
        if is_spawned and "SLURM_JOB_ID" not in os.environ:  # Each call has new processes, which remember nothing.
            return self._job_of_children
        self._job = self._job or identify_job(settings, rank)
        return self._job
