"""What the callbacks share: a `GPUMonitor` and its phases, driven by hooks that must never raise."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from itwin_profile.common.log import suppress_and_warn, warn_once
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.integrations.tracking_config import LoggerSpec, TrackingConfig
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow.target import resolve_target, target_of
from itwin_profile.monitor import GPUMonitor, running_call
from itwin_profile.monitor.measured_call import MeasuredCall
from itwin_profile.monitor.phases import phase
from itwin_profile.recording.job_id import identify_job
from itwin_profile.recording.layout import new_id
from itwin_profile.settings import Settings

Function = TypeVar("Function", bound=Callable[..., None])

# An outer monitor spans fit and test, and must not feed the same folder twice.
_specs_of: WeakKeyDictionary[MeasuredCall, set[LoggerSpec]] = WeakKeyDictionary()
_has_finalized = False


def never_raises(hook: Function) -> Function:
    """For a callback's hooks."""

    @functools.wraps(hook)
    def guarded(*args: Any, **kwargs: Any) -> None:
        with suppress_and_warn(f"the callback's {hook.__name__} failed"):
            hook(*args, **kwargs)

    return cast(Function, guarded)


def with_settings_signature(init: Function) -> Function:
    """Show `**settings` as the parameters that it stands for, which is how LightningCLI learns them."""
    *named, _ = inspect.signature(init).parameters.values()
    settings = [
        inspect.Parameter(
            setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=cast(Any, setting.type) | None
        )
        for setting in fields(Settings)
    ]
    init.__signature__ = inspect.Signature([*named, *settings])  # type: ignore[attr-defined]
    return init


class CallbackSession:
    """One callback's monitors and phases. All the calls that it measures, such as a fit and a test, are one job."""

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
        find_trackers: Callable[[], TrackingConfig],
        own_tracking_uri: str | None = None,
        relays: Sequence[Any] = (),
    ) -> None:
        """Call it on every rank. `find_trackers` is asked on rank 0 alone."""
        self.stop(failed=True)
        outer, settings = running_call(), Settings.resolve(self._settings)
        if rank.global_rank == 0:
            config = self._choose(find_trackers(), rank, settings, outer)
        elif (config := TrackingConfig.receive(own_tracking_uri) or TrackingConfig()).job is None:
            warn_once(f"rank {rank.global_rank} did not learn the trainer's loggers from rank 0, and only records")
        loggers = [*members(self._logger), *relays, config.mlflow]
        fed = set() if outer is None else _specs_of.setdefault(outer, set())
        for spec in {spec for spec in config.loggers if not spec.is_disabled} - fed:
            with suppress_and_warn(f"GPU metrics do not go to {spec.kind}"):
                loggers.append(spec.logger())
                fed.add(spec)
        job, strategy = config.job or self._identify(rank, settings, outer), strategy if rank.world_size > 1 else None
        self.monitor = GPUMonitor(loggers, rank=rank, strategy=strategy, job=job, resolved_settings=settings)
        self.is_running = True
        self.monitor.start()
        if (call := running_call()) is not None:
            _specs_of[call] = fed

    def stop(self, failed: bool = False) -> None:
        """Only a process's first job is finalized at once. Later folds would each pay for the tracker again.

        After a failure that is left for later too, so that the error shows first.
        """
        global _has_finalized
        for name in reversed(list(self._phases)):
            self.leave(name)
        if self.is_running and self.monitor is not None:
            self.is_running = False
            self.monitor.stop(failed)
            if not (failed or _has_finalized):
                _has_finalized = True
                self.monitor.finish()

    def enter(self, name: str) -> None:
        if name not in self._phases:
            self._phases[name] = phase(name)
            self._phases[name].__enter__()

    def leave(self, name: str) -> None:
        if (entered := self._phases.pop(name, None)) is not None:
            entered.__exit__()

    def _choose(
        self, found: TrackingConfig, rank: Rank, settings: Settings, outer: MeasuredCall | None
    ) -> TrackingConfig:
        """On rank 0. The callback's own MLflow logger comes before the trainer's, and that before the active run."""
        target = found.mlflow or resolve_target(None, rank)
        if any(map(target_of, members(self._logger))):
            target = None
        job_run_id = target.for_all_ranks().parent_run_id if target else None
        config = TrackingConfig(target, found.loggers, self._identify(rank, settings, outer, job_run_id))
        if rank.world_size > 1:
            config.share()
        return config

    def _identify(
        self, rank: Rank, settings: Settings, outer: MeasuredCall | None, job_run_id: str | None = None
    ) -> JobIdentity:
        if outer is not None and outer.job_folder is not None:
            return JobIdentity(outer.job_folder.name)
        if settings.job_id or job_run_id:
            return identify_job(settings, rank, job_run_id)
        is_spawned = rank.world_size > 1 and os.getppid() == self._maker_pid
        if is_spawned and "SLURM_JOB_ID" not in os.environ:  # Each call has new processes, which remember nothing.
            return self._job_of_children
        self._job = self._job or identify_job(settings, rank)
        return self._job
