"""Finds or makes a job run and a rank's worker run. Ranks meet through a tag, never through each other."""

import time
from typing import Any

from itwin_profile.errors import ProfileError
from itwin_profile.loggers.mlflow_client import experiment_id
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.recording.events import Start

JOB_TAG = "itwin_profile.job_id"
RANK_TAG = "itwin_profile.rank"
PARENT_TAG = "mlflow.parentRunId"
_MADE_TAG = "itwin_profile.made_run"


class RunNotThereYetError(ProfileError):
    """Another process is to make the run. This is a wait, not a fault."""


class RunTree:
    """With `takes_over`, it makes what another rank or the trainer's own log should have made."""

    def __init__(self, client: Any, target: MLflowTarget, start: Start, takes_over: bool = False) -> None:
        self._client, self._target, self._start = client, target, start
        self._may_make_worker = target.owns_runs or takes_over
        self._leads = start.rank.global_rank == target.first_rank
        self._may_make_job = takes_over or (target.owns_runs and self._leads)
        if target.run_id:
            self.worker = client.get_run(target.run_id)
            parent_id = self.worker.data.tags.get(PARENT_TAG) if start.rank.world_size > 1 else None
            parent_id = target.parent_run_id or parent_id
            self.job = client.get_run(parent_id) if parent_id else self.worker
        else:
            self.job = client.get_run(target.parent_run_id) if target.parent_run_id else self._find_or_make_job()
            if self._leads and self.job.data.tags.get(JOB_TAG) != start.job.job_id:
                client.set_tag(self.job.info.run_id, JOB_TAG, start.job.job_id)
            self.worker = self._find_or_make_worker()

    def reopen(self) -> None:
        """A resumed job is running again."""
        for run in self._own_runs():
            if run.info.status != "RUNNING" and (run is self.worker or self._leads):
                self._client.update_run(run.info.run_id, status="RUNNING")

    def end(self, outcome: str, unix_time: float) -> None:
        """One rank's failure fails the job. Otherwise the job run ends as the first rank does."""
        status = {"returned": "FINISHED", "raised": "FAILED"}.get(outcome, "KILLED")
        for run in self._own_runs():
            run_id = run.info.run_id
            is_ours_to_end = run is self.worker or status == "FAILED"
            if is_ours_to_end or (self._leads and self._client.get_run(run_id).info.status == "RUNNING"):
                # set_terminated would also print the run's URL on the user's stdout.
                store = self._client._tracking_client.store
                store.update_run_info(run_id, _status_code(status), round(unix_time * 1e3), None)

    def _own_runs(self) -> list[Any]:
        """Never one that the caller gave."""
        pairs = [(self.worker, self._target.run_id), (self.job, self._target.run_id or self._target.parent_run_id)]
        return [run for run, given in pairs if self._target.owns_runs and not given and _MADE_TAG in run.data.tags]

    def _find_or_make_job(self) -> Any:
        job, target = self._start.job, self._target
        if self._may_make_job:
            experiments = [experiment_id(self._client, target.experiment_name)]
        else:  # The first rank may have joined a run of any experiment.
            experiments = [experiment.experiment_id for experiment in self._client.search_experiments()]
        runs = self._client.search_runs(experiments, f"tags.`{JOB_TAG}` = '{job.job_id}'")  # newest first
        if job.launched_at is not None:
            launched_ms = job.launched_at * 1e3
            runs = [run for run in runs if run.info.status == "RUNNING" or (run.info.end_time or 0) > launched_ms]
            runs.sort(key=lambda run: abs(run.info.start_time - launched_ms))
        if runs:
            return runs[0]
        if not self._may_make_job:
            raise RunNotThereYetError(f"rank {target.first_rank} has not made the job run")
        description = {"mlflow.note.content": target.run_description} if target.run_description else {}
        return self._make(experiments[0], target.run_name or job.job_id, {JOB_TAG: job.job_id, **description})

    def _find_or_make_worker(self) -> Any:
        rank, job = self._start.rank.global_rank, self.job.info
        query = f"tags.`{PARENT_TAG}` = '{job.run_id}' and tags.`{RANK_TAG}` = '{rank}'"
        if runs := self._client.search_runs([job.experiment_id], query):
            return runs[-1]
        if not self._may_make_worker:
            raise RunNotThereYetError("the trainer has not made its worker run")
        return self._make(job.experiment_id, f"worker_{rank}", {PARENT_TAG: job.run_id, RANK_TAG: str(rank)})

    def _make(self, experiment: str, name: str, tags: dict[str, str]) -> Any:
        start_ms = round(min(self._start.unix_time, time.time()) * 1e3)
        return self._client.create_run(experiment, start_ms, {**tags, _MADE_TAG: "true"}, name)


def _status_code(status: str) -> int:
    from mlflow.entities import RunStatus

    return int(RunStatus.from_string(status))
