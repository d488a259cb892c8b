"""Carries the monitor's arguments out to the workers, and their recordings back. They need not share a disk."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itwin_profile.common.log import suppress_and_warn, warn
from itwin_profile.common.ranks import Rank
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow.target import resolve_target, target_of
from itwin_profile.monitor import GPUMonitor
from itwin_profile.recording.layout import new_id, rank_folder
from itwin_profile.recording.reader import Recording, read_streams
from itwin_profile.settings import Settings

if TYPE_CHECKING:
    from itwin_profile.analysis.results import Summary

RankRecording = dict[str, bytes]  # one rank's files, by name


@dataclass(frozen=True)
class MonitorPlan:
    """The caller's choices, in a form that means the same on any machine."""

    settings: Settings
    chosen: dict[str, Any]  # the settings that the caller gave; a worker's environment may supply the others
    loggers: list[Any]
    parent_run_id: str | None

    @property
    def job_folder(self) -> Path:
        return Path(self.settings.savedir, self.chosen["job_id"])


def check_monitor_arguments(monitor: Mapping[str, Any] | None) -> dict[str, Any]:
    if monitor is not None and not isinstance(monitor, Mapping):
        raise ConfigError(f"monitor must be a dict of GPUMonitor's arguments, not {monitor!r}")
    arguments = dict(monitor or {})
    if taken := sorted(arguments.keys() & {"rank", "strategy", "job", "run_id"}):
        raise ConfigError(f"monitor cannot set {taken[0]}; to log under a run that exists, give parent_run_id")
    GPUMonitor(**arguments)
    return arguments


def plan_monitors(monitor: Mapping[str, Any] | None) -> MonitorPlan:
    """On the caller, whose active run, tracking URI and environment the workers cannot see."""
    explicit = check_monitor_arguments(monitor)
    logger, parent_run_id = explicit.pop("logger", None), explicit.pop("parent_run_id", None)
    settings, defaults = Settings.resolve(explicit), asdict(Settings())
    chosen = {name: value for name, value in asdict(settings).items() if name in explicit or value != defaults[name]}
    loggers = []
    for member in list(members(logger)) or [None]:
        own = target_of(member)
        if target := resolve_target(member, Rank(own.first_rank if own else 0), parent_run_id=parent_run_id):
            loggers.append(target := target.for_all_ranks())
            parent_run_id = target.parent_run_id
        elif member is not None:
            loggers.append(member)
    chosen["job_id"] = settings.job_id or parent_run_id or new_id()
    with suppress(OSError):  # A worker that finds this folder records into it.
        os.makedirs(settings.savedir, exist_ok=True)
    return MonitorPlan(settings, chosen, loggers, parent_run_id)


class RankMeasurement:
    """On the worker: one rank's monitor, and the files that it adds to the job's recording."""

    def __init__(self, plan: MonitorPlan, rank: Rank) -> None:
        settings = dict(plan.chosen)
        if not os.access(plan.settings.savedir, os.W_OK):
            del settings["savedir"]
        self.monitor = GPUMonitor(
            plan.loggers, parent_run_id=plan.parent_run_id, rank=rank, strategy="dask", **settings
        )
        self._rank = rank.global_rank
        self._earlier = set(self._files(Path(self.monitor.settings.savedir, settings["job_id"])))

    def recording(self) -> RankRecording:
        folder, files = self.monitor.job_folder, {}
        for path in self._files(folder) if folder else ():
            if path not in self._earlier:
                with suppress(OSError):
                    files[path.name] = path.read_bytes()
        return files

    def _files(self, job_folder: Path) -> list[Path]:
        with suppress(OSError):
            return list(rank_folder(job_folder, self._rank).iterdir())
        return []


def keep_recordings(job_folder: Path, recordings: Mapping[int, RankRecording]) -> None:
    """On the caller: complete its copy of the job's folder. On a shared disk there is nothing to add."""
    try:
        for rank, files in recordings.items():
            folder = rank_folder(job_folder, rank)
            for name, content in files.items():
                if not (folder / name).exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(content)
    except OSError as error:
        warn(f"cannot copy the workers' recordings to {job_folder} ({error.strerror}); each worker has its own")


def summarize_recordings(recordings: Mapping[int, RankRecording]) -> "Summary | None":
    """This launch alone, though the job's folder may hold earlier ones. A fault here must not cost the results."""
    from itwin_profile.analysis.summary import summarize
    from itwin_profile.views.shown import shown

    with suppress_and_warn("cannot summarise the job"), tempfile.TemporaryDirectory(prefix="itwin-profile-") as name:
        keep_recordings(Path(name), recordings)
        if streams := read_streams(Path(name)):
            return shown(summarize(Recording(Path(name), streams)))
    return None
