"""Finds or makes a job run and a rank's worker run. Ranks meet through a tag, never through each other."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from itwin_profile.common.retry import NotYetError, RefusedError
from itwin_profile.loggers.entries import SIMULATED_TAG
from itwin_profile.loggers.mlflow.client import Client, MissingError, Run, search
from itwin_profile.loggers.mlflow.target import PARENT_TAG, MLflowTarget
from itwin_profile.recording.events import Start

JOB_TAG = "itwin_profile.job_id"
RANK_TAG = "itwin_profile.rank"
MADE_TAG = "itwin_profile.made_run"
DESCRIPTION_TAG = "mlflow.note.content"
_CLAIM_TAG = "itwin_profile.claim"  # when a run was asked for: of two that were made at once, the first stays
_CLUSTER_TAG = "itwin_profile.cluster"
_TAGS_OF_THE_JOB = (SIMULATED_TAG, "gpu_shared")  # which the ranks write on the job run as they go
_START_SKEW_MS = 60_000
_STATUSES = {"returned": "FINISHED", "raised": "FAILED"}


class RunNotThereYetError(NotYetError):
    """Another process is to make the run. This is a wait, not a fault."""


class RunTree:
    """One rank's two runs. With `takes_over`, it makes what another rank or the trainer's log should have made.

    `number` is the rank's in the job, where that is not the one that its process gave.
    """

    def __init__(
        self, client: Client, target: MLflowTarget, start: Start, takes_over: bool = False, number: int | None = None
    ) -> None:
        self.client, self._target, self._start = client, target, start
        self._number = start.rank.global_rank if number is None else number
        self._may_make_worker = target.owns_runs or takes_over
        self._leads = start.rank.global_rank == target.first_rank
        self._may_make_job = takes_over or (target.owns_runs and self._leads)
        if target.run_id:
            self.worker = _undeleted(client.get_run(target.run_id))
            parent_id = target.parent_run_id or (
                self.worker.tags.get(PARENT_TAG) if start.rank.world_size > 1 else None
            )
            self.job = client.get_run(parent_id) if parent_id else self.worker
            return

        self.job = _undeleted(client.get_run(target.parent_run_id)) if target.parent_run_id else self._job_run()
        former = self._former_job_run()
        if self._leads and self.job.tags.get(JOB_TAG) != start.job.job_id:
            client.log_batch(self.job.run_id, [], {}, {JOB_TAG: start.job.job_id})
        if former and former.experiment_id == self.job.experiment_id:
            self._take_workers_from(former)
        elif former:
            self._leave(former)
        self.worker = self._worker_run()

    @property
    def is_alone(self) -> bool:
        return self._start.rank.world_size == 1

    @property
    def has_own_span(self) -> bool:
        return self._target.has_own_span

    def workers(self) -> list[Run]:
        """The worker runs of all ranks, as they are now."""
        if self.worker.run_id == self.job.run_id:
            return [self.client.get_run(self.job.run_id)]
        return _find(self.client, [self.job.experiment_id], {PARENT_TAG: self.job.run_id})

    def reopen(self) -> None:
        """A resumed job is running again."""
        for run in self._own_runs():
            if run.status != "RUNNING" and (run is self.worker or self._leads):
                self.client.set_status(run.run_id, "RUNNING")
                run.status = "RUNNING"

    def end(self, outcome: str, unix_time: float) -> None:
        """One rank's failure fails the job, and its death kills it. Else the job run ends as the first rank does."""
        status, own = _STATUSES.get(outcome, "KILLED"), self._own_runs()
        for run in {run.run_id: run for run in (self.worker, self.job)}.values():
            if run is self.worker and run in own:
                self._end(run, status, unix_time)
            elif run in own and (status != "FINISHED" or self._leads):
                self._set_job_status(status, unix_time)
            # A script that is killed cannot end its own run.
            elif status == "KILLED" and self._target.owns_runs and self.client.get_run(run.run_id).status == "RUNNING":
                self.client.set_status(run.run_id, status, round(unix_time * 1e3))

    def end_job(self, outcome: str, unix_time: float) -> None:
        """Give the job run the job's outcome, whatever the first rank did."""
        if MADE_TAG in self.job.tags and self.job.tags.get(JOB_TAG) == self._start.job.job_id:
            self._end(self.client.get_run(self.job.run_id), _STATUSES.get(outcome, "KILLED"), unix_time)

    def _end(self, run: Run, status: str, unix_time: float) -> None:
        if (run.status, run.end_ms) != (status, end_ms := round(unix_time * 1e3)):
            self.client.set_status(run.run_id, status, end_ms)
            run.status, run.end_ms = status, end_ms

    def _set_job_status(self, status: str, unix_time: float) -> None:
        now = self.client.get_run(self.job.run_id).status
        if status == "FAILED" or now == "RUNNING" or (status, now) == ("KILLED", "FINISHED"):
            self.client.set_status(self.job.run_id, status, round(unix_time * 1e3))

    def _own_runs(self) -> list[Run]:
        """Never one that the caller gave."""
        pairs = [(self.worker, self._target.run_id), (self.job, self._target.run_id or self._target.parent_run_id)]
        return [run for run, given in pairs if self._target.owns_runs and not given and MADE_TAG in run.tags]

    def _job_run(self) -> Run:
        job, target = self._start.job, self._target
        experiment = experiment_of(self.client, target, may_make=self._may_make_job)
        runs = self._runs_of_this_job([experiment] if experiment else [], experiment)
        if not runs and not self._leads:  # The first rank may have joined a run of any experiment.
            runs = self._runs_of_this_job(list(self.client.experiment_names()), experiment)
        if runs:
            return runs[0]
        if not self._may_make_job or experiment is None:
            raise RunNotThereYetError(f"rank {target.first_rank} has not made the job run")
        tags = {JOB_TAG: job.job_id, _CLUSTER_TAG: job.cluster, DESCRIPTION_TAG: target.run_description}
        return self._make(
            experiment,
            target.run_name or job.name or job.job_id,
            tags,
            lambda: self._runs_of_this_job([experiment], experiment),
        )

    def _former_job_run(self) -> Run | None:
        """The run that was the job's before the script opened its first run, or its second."""
        target, job_id = self._target, self._start.job.job_id
        if target.former_run_id:
            with suppress(MissingError):
                first = self.client.get_run(target.former_run_id)
                return first if first.tags.get(JOB_TAG) == job_id else None
        if not (target.is_default and target.parent_run_id):
            return None
        found = _find(self.client, list(self.client.experiment_names()), {JOB_TAG: job_id})
        # One of our own that has totals is an earlier launch's result, and stays.
        ours = [run for run in found if MADE_TAG in run.tags and self._is_this_job(run, run.experiment_id)]
        return next((run for run in ours if not run.latest), None)

    def _take_workers_from(self, former: Run) -> None:
        """Nesting is a tag, so it can be corrected. Each rank moves its own worker, and the first rank moves all."""
        tags = {PARENT_TAG: former.run_id} if self._leads else _tags_of_worker(former, self._number)
        for worker in _find(self.client, [former.experiment_id], tags):
            if RANK_TAG in worker.tags:
                self.client.log_batch(worker.run_id, [], {}, {PARENT_TAG: self.job.run_id})
        if not self._leads:
            return
        if kept := {key: value for key, value in former.tags.items() if key in _TAGS_OF_THE_JOB}:
            self.client.log_batch(self.job.run_id, [], {}, kept)
        if MADE_TAG in former.tags:
            self.client.delete_run(former.run_id)
        else:
            self.client.log_batch(former.run_id, [], {}, {JOB_TAG: "none"})

    def _leave(self, former: Run) -> None:
        """MLflow cannot move a run to another experiment. So each rank deletes its own, and delivers its call anew."""
        if MADE_TAG not in former.tags:
            return
        for worker in _find(self.client, [former.experiment_id], _tags_of_worker(former, self._number)):
            self.client.delete_run(worker.run_id)
        if not _find(self.client, [former.experiment_id], {PARENT_TAG: former.run_id}):
            with suppress(RefusedError):  # Another rank has just done it.
                self.client.delete_run(former.run_id)

    def _runs_of_this_job(self, experiments: list[str], own_experiment: str | None) -> list[Run]:
        found = _find(self.client, experiments, {JOB_TAG: self._start.job.job_id})
        return sorted((run for run in found if self._is_this_job(run, own_experiment)), key=_claim)

    def _is_this_job(self, run: Run, own_experiment: str | None) -> bool:
        """An id that the user gave means one job within an experiment. Elsewhere, or if derived, it may be reused."""
        job = self._start.job
        if run.tags.get(_CLUSTER_TAG, job.cluster) != job.cluster or (
            self._target.needs_new_run and MADE_TAG not in run.tags
        ):
            return False
        launched_ms = 1e3 * (job.launched_at or self._start.unix_time)
        if run.experiment_id == own_experiment:
            is_recent = run.status == "RUNNING" and run.start_ms > launched_ms - _START_SKEW_MS
            if job.launched_at is None or is_recent or (run.end_ms or 0) > launched_ms:
                return True
        leads = _find(self.client, [run.experiment_id], _tags_of_worker(run, self._target.first_rank))
        times_ms = [
            ms for lead in leads for ms in (lead.start_ms, *(point.timestamp_ms for point in lead.latest.values()))
        ]
        return max(times_ms, default=0) >= launched_ms

    def _worker_run(self) -> Run:
        rank, job = self._number, self.job

        def find() -> list[Run]:
            return sorted(_find(self.client, [job.experiment_id], _tags_of_worker(job, rank)), key=_claim)

        if runs := find():
            return runs[0]
        if not self._may_make_worker:
            raise RunNotThereYetError("the trainer has not made its worker run")
        return self._make(job.experiment_id, f"worker_{rank}", _tags_of_worker(job, rank), find)

    def _make(self, experiment: str, name: str, tags: Mapping[str, str | None], find: Callable[[], list[Run]]) -> Run:
        """MLflow cannot make a run only if there is none. So look again, and give way to one that came first."""
        claim = f"{time.time():.6f}-{os.urandom(4).hex()}"
        tags = {**self._target.source_tags, **tags, MADE_TAG: "true", _CLAIM_TAG: claim}
        start_ms = round(min(self._start.unix_time, time.time()) * 1e3)
        made = self.client.create_run(experiment, name, start_ms, {key: value for key, value in tags.items() if value})
        first, *others = find() or [made]
        for run in others:
            if run.tags.get(_CLAIM_TAG) == claim:
                self.client.delete_run(run.run_id)
        return first


def find_job_run(client: Client, job_id: str | None, target: MLflowTarget | None) -> Run | None:
    """The newest run of this job, or with no id of any job. It makes nothing."""
    with suppress(MissingError):
        if target and target.named_run_id:
            return client.get_run(target.named_run_id)
    runs = [
        run for run in _find(client, list(client.experiment_names()), {JOB_TAG: job_id}) if RANK_TAG not in run.tags
    ]
    return max(runs, key=lambda run: run.start_ms, default=None)


def child_runs(client: Client, job: Run) -> list[Run]:
    """Its ranks' runs, and the trials that are nested in it. The first rank comes first."""
    children = _find(client, [job.experiment_id], {PARENT_TAG: job.run_id})
    return sorted(
        children, key=lambda run: (RANK_TAG not in run.tags, run.tags.get(RANK_TAG, "").zfill(9), run.start_ms)
    )


def _find(client: Client, experiments: list[str], tags: Mapping[str, str | None]) -> list[Run]:
    """The runs that have these tags, where None stands for any value. GitLab ignores a search's filter."""
    query = " and ".join(
        f"tags.`{key}` = '{value}'" if value else f"tags.`{key}` LIKE '%'" for key, value in tags.items()
    )
    found = search(client, experiments, query)
    return [
        run for run in found if all(key in run.tags and value in (None, run.tags[key]) for key, value in tags.items())
    ]


def experiment_of(client: Client, target: MLflowTarget, may_make: bool = True) -> str | None:
    """The id of the target's experiment."""
    name = target.experiment_name
    if target.experiment_id:
        return target.experiment_id
    if (experiment := client.find_experiment(name)) is None and may_make:
        try:
            return client.create_experiment(name)
        except RefusedError:
            if (experiment := client.find_experiment(name)) is None:  # Else another job was faster.
                raise
    if experiment and experiment.is_deleted:
        raise RefusedError(f"the MLflow experiment '{name}' is deleted: restore it, or choose another name")
    return experiment.experiment_id if experiment else None


def _undeleted(run: Run) -> Run:
    if run.is_deleted:
        raise RefusedError(f"the run {run.run_id} is deleted")
    return run


def _claim(run: Run) -> tuple[str, int, str]:
    return run.tags.get(_CLAIM_TAG, ""), run.start_ms, run.run_id


def _tags_of_worker(job: Run, rank: int) -> dict[str, str]:
    return {PARENT_TAG: job.run_id, RANK_TAG: str(rank)}
