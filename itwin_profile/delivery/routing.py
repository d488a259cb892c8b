"""Decides where a rank's samples go, given whatever the user passed as a logger."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from itwin_profile.errors import ConfigError
from itwin_profile.loggers.base import ALL_RANKS, selects_rank
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow import MLFlowLogger
from itwin_profile.loggers.mlflow_target import MLflowTarget, absolute_uri, configured_tracking_uri, has_active_run
from itwin_profile.ranks import Rank
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.redaction import redact
from itwin_profile.settings import Settings


def route(
    logger: Any, rank: Rank, run_id: str | None = None, parent_run_id: str | None = None
) -> tuple[MLflowTarget | None, list[Any]]:
    """The rank's place in MLflow, if any, and its other loggers. The active run is not yet considered."""
    target, others = None, []
    if logger is None and (has_active_run() or run_id or parent_run_id) and (uri := configured_tracking_uri()):
        target = MLflowTarget(uri)
    for each in members(logger):
        is_selected = selects_rank(getattr(each, "log_on_workers", ALL_RANKS), rank.global_rank)
        if isinstance(each, MLFlowLogger):
            target = each.target if is_selected else target
        elif _is_itwinai_mlflow_logger(each):
            # On every rank: its default of rank 0 alone would make one GPU's energy the job's.
            target = MLflowTarget(absolute_uri(each.tracking_uri), each.experiment_name)
        elif not callable(getattr(each, "log", None)):
            raise ConfigError(f"logger must have a `log` method, as itwin_profile.loggers.Logger does, not {each!r}")
        elif is_selected:
            others.append(each)
    if target and (run_id or parent_run_id):
        target = replace(target, run_id=run_id or None, parent_run_id=parent_run_id or None)
    return target, others


def _is_itwinai_mlflow_logger(logger: Any) -> bool:
    return hasattr(logger, "tracking_uri") and any(kind.__name__ == "MLFlowLogger" for kind in type(logger).__mro__)


def reason_to_only_record(target: MLflowTarget, settings: Settings, rank: Rank) -> str | None:
    if settings.offline:
        return "offline is set"
    if rank.multi_node and target.is_on_disk:
        return "several nodes cannot safely share a store on disk"
    return None


def record_target(writer: StreamWriter, target: MLflowTarget) -> None:
    """So that `sync` knows where the stream belongs."""
    writer.event("tracker", **{**asdict(target), "tracking_uri": redact(target.tracking_uri)})


def backlog_notice(job_folder: Path) -> str:
    return f"MLflow did not get everything; to deliver the rest: {sync_command(job_folder)}"


def sync_command(job_folder: Path) -> str:
    return shlex.join(["itwin-profile", "sync", str(job_folder)])
