"""`MLflowTarget`, a place in MLflow, and `resolve_target`, which chooses a rank's. Neither imports mlflow."""

import getpass
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from itwin_profile.common.log import warn_once
from itwin_profile.common.paths import absolute_path, is_on_network_file_system, own_command
from itwin_profile.common.ranks import Rank
from itwin_profile.common.redaction import HIDDEN, redact, without_credentials
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.base import ALL_RANKS, DEFAULT_EXPERIMENT, selects_rank
from itwin_profile.loggers.collection import is_text_logger, members
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.settings import Settings

SQLITE = "sqlite:///"
PARENT_TAG = "mlflow.parentRunId"
USER_TAG = "mlflow.user"
EMBEDDED_STORE = "mlflow/mlflow.db"  # below a logger's savedir
_SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "KUBERNETES_SERVICE_HOST")

_stores: dict[str, str] = {}  # where each relative URI has led
_source: str | None = None


@dataclass(frozen=True)
class MLflowTarget:
    """A place in MLflow: runs that exist, or the experiment in which to make them. It can stand in for a logger."""

    tracking_uri: str
    experiment_name: str = DEFAULT_EXPERIMENT
    run_name: str | None = None
    run_description: str | None = None
    run_id: str | None = None  # the worker run, where the caller has one
    parent_run_id: str | None = None  # the job run, likewise
    first_rank: int = 0  # the rank that makes the job run
    owns_runs: bool = True  # False where the trainer's own log makes and ends them
    log_on_workers: int | Sequence[int] = ALL_RANKS
    is_known_to_all: bool = True  # False for the active run of one rank among several
    experiment_id: str | None = None  # in place of the name
    source: str = field(default_factory=lambda: _script())  # the user's script
    source_tags: Mapping[str, str] = field(default_factory=dict)  # MLflow's usual ones, for the runs that we make
    needs_new_run: bool = False  # for a job whose script has several runs of its own, none of which is the whole
    is_default: bool = False  # for a script that has chosen no run, and may yet open one
    former_run_id: str | None = None  # the script's first run, which was the job run until a second came
    has_own_span: bool = False  # True where `run_id` gets the points of its own span, and so none of the call's

    @classmethod
    def of_job_run(cls, tracking_uri: str, run_id: str, rank: Rank) -> "MLflowTarget":
        """A single process writes into the run, and several write into worker runs below it."""
        ids = (run_id, None) if rank.world_size == 1 else (None, run_id)
        return cls(absolute_uri(tracking_uri), run_id=ids[0], parent_run_id=ids[1])

    @classmethod
    def from_json(cls, values: Mapping[str, Any], own_uri: str | None = None) -> "MLflowTarget":
        """The credentials that `to_json` left out come from `own_uri` or MLflow's settings, if those have them."""
        target = from_known_keys(cls, {"source": "", **values})
        stored = without_credentials(target.tracking_uri)
        known = filter(None, (own_uri, configured_tracking_uri()))
        uri = next((target for target in known if without_credentials(redact(target)) == stored), None)
        return replace(target, tracking_uri=uri or (stored if HIDDEN in target.tracking_uri else target.tracking_uri))

    def to_json(self) -> dict[str, Any]:
        """For a recording, or for another rank."""
        return {**asdict(self), "tracking_uri": redact(self.tracking_uri)}

    @property
    def is_on_disk(self) -> bool:
        return self.tracking_uri.startswith((SQLITE, "file:", "/"))

    @property
    def named_run_id(self) -> str | None:
        """The job run, where the target names one that exists."""
        return self.parent_run_id or self.run_id

    @property
    def given_run_id(self) -> str | None:
        """The run that gets the whole call because the user named it, or had it open as the call began."""
        return None if self.is_default else self.named_run_id

    def as_default(self) -> "MLflowTarget":
        """The same tracker and experiment, with no run chosen."""
        return replace(self, run_id=None, parent_run_id=None, owns_runs=True, is_known_to_all=True, is_default=True)

    def job_run_id(self, rank: Rank) -> str | None:
        """The job run's id, if every rank is sure to know it."""
        return (self.parent_run_id or (self.run_id if rank.world_size == 1 else None)) if self.is_known_to_all else None

    def for_all_ranks(self) -> "MLflowTarget":
        """The same job run, with a worker run for each rank below it."""
        return replace(self, run_id=None, parent_run_id=self.named_run_id, is_known_to_all=True)

    def joining_active_run(self, rank: Rank) -> "MLflowTarget":
        """Take the run that the user's own MLflow calls go to, unless a run is chosen already."""
        if self.run_id or self.parent_run_id or self.tracking_uri != (configured_tracking_uri() or self.tracking_uri):
            return self
        run = _active_run()
        if (run_id := run.info.run_id if run else os.environ.get("MLFLOW_RUN_ID")) is None:
            return self
        target = replace(self, is_known_to_all=rank.world_size == 1 or run is None)
        target = replace(target, experiment_id=run.info.experiment_id) if run else target
        if rank.world_size == 1:
            return replace(target, run_id=run_id)
        if run and (run.info.run_name or "").startswith("worker_"):  # as itwinai names each rank's own
            return replace(target, run_id=run_id, parent_run_id=run.data.tags.get(PARENT_TAG))
        return replace(target, parent_run_id=run_id)

    def with_source_tags(self) -> "MLflowTarget":
        """Adds who runs which script, at which commit. It asks git."""
        if self.source_tags or self.run_id:
            return self
        tags = {"mlflow.source.name": self.source, "mlflow.source.type": "LOCAL"}
        with suppress(OSError, KeyError):  # A container's user may have no name.
            tags[USER_TAG] = getpass.getuser()
        with suppress(OSError, subprocess.SubprocessError):
            git = ["git", "-C", os.path.dirname(self.source) or ".", "rev-parse", "HEAD"]
            answer = subprocess.run(
                git, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=2, check=True
            )
            tags["mlflow.source.git.commit"] = answer.stdout.strip()
        return replace(self, source_tags=tags)

    def reason_to_only_record(self, settings: Settings, rank: Rank) -> str | None:
        if settings.offline:
            return "only recorded, since offline is set"
        if rank.multi_node and self.is_on_disk:
            return "only recorded, since several nodes cannot safely share a store on disk"
        is_scripts_own = self.named_run_id or self.former_run_id  # Then this host writes to it anyway.
        is_scheduled = any(name in os.environ for name in _SCHEDULER_VARIABLES)
        path = self.tracking_uri.removeprefix(SQLITE)
        if is_scheduled and not is_scripts_own and path != self.tracking_uri and is_on_network_file_system(path):
            return "only recorded, since jobs on other nodes may write to the same SQLite file on a network disk"
        return None

    def early_reason_to_only_record(self, settings: Settings, rank: Rank) -> str | None:
        """For the process that was told this target. Its default may yet give way to the tracker of rank 0."""
        return None if self.is_default and not settings.offline else self.reason_to_only_record(settings, rank)

    def ui_command(self) -> str:
        return own_command("ui", "--tracking-uri", self.tracking_uri)

    def announce(self, rank: Rank, settings: Settings) -> None:
        """Tell the user how to browse the embedded store, which they did not choose and cannot guess."""
        is_embedded = self.tracking_uri.startswith(SQLITE) and self.tracking_uri.endswith(EMBEDDED_STORE)
        if is_embedded and rank.global_rank == self.first_rank and not self.reason_to_only_record(settings, rank):
            warn_once(f"to browse the runs: {self.ui_command()}")


def resolve_target(
    logger: Any, rank: Rank, run_id: str | None = None, parent_run_id: str | None = None
) -> MLflowTarget | None:
    """Where a rank's samples go in MLflow, given whatever the user passed as a logger. None for nowhere.

    Runs that are named come first, then the logger's own, then the active run, and last a new run in the
    logger's experiment. With no logger, a run that is named or active is enough.
    """
    targets = filter(None, map(target_of, members(logger)))
    target = next((target for target in targets if selects_rank(target.log_on_workers, rank.global_rank)), None)
    if (
        (logger is None or is_text_logger(logger))
        and (_active_run() or run_id or parent_run_id)
        and (uri := configured_tracking_uri())
    ):
        target = MLflowTarget(uri)
    if target and (run_id or parent_run_id):
        return replace(target, run_id=run_id or None, parent_run_id=parent_run_id or None)
    return target and target.joining_active_run(rank)


def target_of(logger: Any) -> MLflowTarget | None:
    """The target of one logger, if that is for MLflow."""
    if isinstance(target := getattr(logger, "target", logger), MLflowTarget):
        return target
    if hasattr(logger, "tracking_uri") and any(kind.__name__ == "MLFlowLogger" for kind in type(logger).__mro__):
        # itwinai's. On every rank: its default of rank 0 alone would make one GPU's energy the job's.
        return MLflowTarget(absolute_uri(logger.tracking_uri), logger.experiment_name)
    return None


def other_loggers(logger: Any, rank: Rank) -> list[Any]:
    """The rank's loggers that are not for MLflow. It refuses what is no logger."""
    others = [member for member in members(logger) if target_of(member) is None]
    for other in others:
        if not is_logger(other):
            raise ConfigError(f"logger must have a `log` method, as itwin_profile.loggers.Logger does, not {other!r}")
    return [other for other in others if selects_rank(_sampled_ranks(other), rank.global_rank)]


def is_logger(member: Any) -> bool:
    return target_of(member) is not None or callable(getattr(member, "log", None))


def _sampled_ranks(logger: Any) -> Any:
    return ALL_RANKS if getattr(logger, "samples_all_ranks", False) else getattr(logger, "log_on_workers", ALL_RANKS)


def configured_tracking_uri() -> str | None:
    """The URI that the user's own MLflow calls go to, if the user has chosen one."""
    mlflow = sys.modules.get("mlflow")
    if mlflow and (mlflow.active_run() or mlflow.is_tracking_uri_set()):
        return store_uri(mlflow.get_tracking_uri())
    return store_uri(uri) if (uri := os.environ.get("MLFLOW_TRACKING_URI")) else None


def store_uri(uri: str) -> str:
    """Where the user's own MLflow has that URI. A store that it has opened stays where it is after a `chdir`."""
    uri = str(uri)
    if absolute_uri(uri) == uri:
        return uri
    if uri not in _stores or not os.path.exists(store_path(_stores[uri])):
        _stores[uri] = absolute_uri(uri)
    return _stores[uri]


def store_path(uri: str) -> str:
    """The file or folder of a store on disk."""
    return uri.removeprefix(SQLITE).removeprefix("file://").removeprefix("file:").partition("?")[0]


def name_source(path: Path) -> None:
    """Say which file describes this process's jobs, where the program is only ours."""
    global _source
    _source = absolute_path(path)


def _script() -> str:
    script = _source or "".join(sys.argv[:1])
    return absolute_path(script) if os.path.exists(script) else script


def _active_run() -> Any:
    mlflow = sys.modules.get("mlflow")
    return mlflow.active_run() if mlflow else None


def absolute_uri(uri: str | Path) -> str:
    """So that the URI means the same from another working directory."""
    uri = str(uri)
    if uri.startswith(SQLITE):
        return SQLITE + absolute_path(uri.removeprefix(SQLITE))
    if uri.startswith("file:") and not uri.startswith("file:/"):
        return f"file:{absolute_path(uri.removeprefix('file:'))}"
    return uri if ":" in uri or uri == "databricks" else absolute_path(uri)
