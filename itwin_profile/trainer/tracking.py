"""Opens and closes a trainer's loggers. MLflow's is fed through the recording, so it never makes training wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from itwin_profile.delivery.routing import reason_to_only_record, sync_command
from itwin_profile.delivery.trainer_log import TrainerLog
from itwin_profile.jobs import identify_job
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow import MLFlowLogger
from itwin_profile.notices import Once
from itwin_profile.ranks import JobIdentity, Rank
from itwin_profile.settings import Settings


class Tracking:
    """`resumed_job_id` comes from a checkpoint, and puts this launch into the job that wrote it."""

    def __init__(
        self,
        logger: Any,
        settings: Settings,
        rank: Rank,
        strategy: str,
        run_name: str | None,
        resumed_job_id: str | None,
    ) -> None:
        self._logger, self._settings, self._rank, self._strategy = logger, settings, rank, strategy
        self._mlflow = next((each for each in members(logger) if isinstance(each, MLFlowLogger)), None)
        self._target = None
        if self._mlflow is not None:
            target = self._mlflow.target
            self._target = replace(target, run_name=run_name or target.run_name).joining_active_run(rank)
        job_run_id = self._target.run_id if self._target and rank.world_size == 1 else None
        self.job: JobIdentity = identify_job(settings, rank, job_run_id or resumed_job_id)
        self.log: TrainerLog | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        rank = self._rank.global_rank
        if self._mlflow is not None and self._target is not None:
            self._mlflow.worker_rank = rank
            if self._mlflow.should_log() and not self._mlflow.is_initialized:
                self.log = TrainerLog(self._target, self._settings, self._rank, self.job, self._strategy, Once())
                self._mlflow.log_through(self.log, rank)
                if rank == self._target.first_rank:
                    self._mlflow.announce()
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

    def leftover_notice(self) -> str | None:
        """What to tell the user, if the trainer's own log has not reached MLflow."""
        if self.log is None or self.log.is_delivered:
            return None
        reason = reason_to_only_record(self.log.target, self._settings, self._rank)
        state = f"only recorded, since {reason}" if reason else "MLflow did not get everything"
        return f"{state}; to deliver: {sync_command(self.log.files.folder.parent)}"
