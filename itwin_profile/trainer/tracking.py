"""Opens and closes a trainer's loggers. MLflow's is fed through the recording, so it never makes training wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from itwin_profile.common.log import WarnOnce, warn
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.delivery.trainer_log import TrainerLog
from itwin_profile.delivery.worker import INCOMPLETE, sync_notice
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow import MLFlowLogger
from itwin_profile.loggers.mlflow.target import resolve_target
from itwin_profile.monitor.gpu_monitor import GPUMonitor
from itwin_profile.recording.job_id import identify_job
from itwin_profile.settings import Settings


class Tracking:
    """A trainer's job and loggers. `resumed_job_id` comes from a checkpoint, and adds this launch to its job."""

    def __init__(
        self,
        logger: Any,
        settings: Settings,
        rank: Rank,
        strategy: str,
        run_name: str | None,
        resumed_job_id: str | None,
    ) -> None:
        self._logger, self._rank, self._strategy = logger, rank, strategy
        self._mlflow = next((member for member in members(logger) if isinstance(member, MLFlowLogger)), None)
        self.settings, self._target = settings, resolve_target(self._mlflow or [], rank)
        if self._target is not None:
            self._target = replace(self._target, run_name=run_name or self._target.run_name)
        job_run_id = self._target.job_run_id(rank) if self._target else None
        self.job: JobIdentity = identify_job(settings, rank, job_run_id or resumed_job_id)
        self.log: TrainerLog | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        rank = self._rank.global_rank
        if self._mlflow is not None and self._target is not None:
            self._mlflow.worker_rank = rank
            if not self._mlflow.is_initialized:
                self.log = TrainerLog(self._target, self.settings, self._rank, self.job, self._strategy, WarnOnce())
                self._mlflow.log_through(self.log, rank)
                self._target.announce(self._rank, self.settings)
        if self._logger is None:
            yield
            return
        self._logger.worker_rank = rank
        self._logger.create_logger_context(rank=rank, job_id=self.job.job_id)
        try:
            yield
        except BaseException:
            if isinstance(self._logger, Logger):
                self._logger.mark_failed()
            raise
        finally:
            self._logger.destroy_logger_context()

    def finalize(self, monitor: GPUMonitor | None) -> None:
        """A monitor's finalizer also delivers the trainer's own log. With none, wait for that here."""
        is_delivered = self.log is None or self.log.end_uploads(is_waiting=monitor is None)
        if monitor is not None:
            monitor.finish()
        if monitor is not None or self.log is None or is_delivered:
            return
        reason = self.log.target.reason_to_only_record(self.settings, self._rank)
        warn(sync_notice(reason or INCOMPLETE, self.log.files.folder.parent))
