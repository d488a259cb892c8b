"""The job of a launch: its id and its default place in MLflow, and how its command finalizes it."""

import os
import shutil
import socket
import time
from functools import partial
from pathlib import Path

from itwin_profile.common.launch import Launch
from itwin_profile.common.log import warn
from itwin_profile.common.ranks import JobIdentity, Rank, discover_rank
from itwin_profile.common.threads import call_within
from itwin_profile.identity.facts import Facts
from itwin_profile.identity.job import Job
from itwin_profile.launch.mailbox import Mailbox
from itwin_profile.loggers.mlflow.logger import MLFlowLogger
from itwin_profile.loggers.mlflow.target import MLflowTarget, configured_tracking_uri
from itwin_profile.monitor import finalizer
from itwin_profile.monitor.measured_call import MeasuredCall
from itwin_profile.recording.events import CALL
from itwin_profile.recording.job_id import identify_job
from itwin_profile.recording.layout import new_id
from itwin_profile.recording.reader import read_streams
from itwin_profile.settings import Settings

_CHECK_PERIOD_S = 0.1
_LAST_RANKS_S = 4.0  # for the samplers of killed ranks to close their recordings
_CHOOSING_VARIABLES = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")


def begin_launch(settings: Settings, name: str | None) -> Launch:
    """Return the parent `run`'s launch, or begin one if there is none, or if a name or a job id differs."""
    above = Launch.from_environment()
    if above is not None and name in (None, above.job.name) and settings.job_id in (None, above.job.job_id):
        return above
    env = {key: value for key, value in os.environ.items() if above is None or key not in above.as_environment()}
    identify = partial(identify_job, settings, discover_rank(), None, env, name)
    job = call_within(settings.start_timeout + settings.flush_timeout, identify) or JobIdentity(new_id(), name=name)
    return Launch(job, new_id())


class DefaultTarget:
    """Where a process's samples go unless the script opens a run. It follows the tracker that the script sets."""

    def __init__(self) -> None:
        self._run_id = os.environ.get("MLFLOW_RUN_ID")  # MLflow unsets it when the script resumes that run.
        self._choice = self._current_choice()
        self._target = MLFlowLogger().target  # Now, since the script may change the working directory.

    def __call__(self, rank: Rank) -> MLflowTarget:
        if (choice := self._current_choice()) != self._choice and choice[0]:
            self._choice, self._target = choice, MLFlowLogger().target
        if self._run_id:
            return MLflowTarget.of_job_run(self._target.tracking_uri, self._run_id, rank)
        return self._target.as_default()

    @staticmethod
    def _current_choice() -> list[str | None]:
        return [configured_tracking_uri(), *map(os.environ.get, _CHOOSING_VARIABLES)]


def command_target(default: DefaultTarget, rank: Rank, job: JobIdentity, mailbox: Mailbox) -> MLflowTarget | None:
    """None once the command's ranks have joined the job of another node's `run`, which then has their GPUs."""
    if any(folder.name != job.job_id for folder in mailbox.ranks_below):
        return None
    return default(rank)


def finalize_command(call: MeasuredCall, outcome: str, mailbox: Mailbox, launched_at: float) -> None:
    """After a command's own call has stopped: total the job once, with all the ranks below it on this node."""
    mailbox.post_command_end()  # A process that ends from now on finalizes the job itself.
    own_folder, by_folder = call.job_folder, mailbox.ranks_below
    if own_folder is None:
        return
    for folder, ranks in by_folder.items():
        call_within(_LAST_RANKS_S, partial(_wait_for_ends, folder, ranks))
    if by_folder.keys() - {own_folder} and drop_if_untrained(own_folder, launched_at):
        by_folder.pop(own_folder, None)
    else:
        by_folder.setdefault(own_folder, set())

    for folder, ranks in by_folder.items():
        if outcome == "returned" and call_within(_LAST_RANKS_S, partial(_goes_on_here, folder, ranks)):
            warn(f"the job goes on in the background, and gives its result when it ends; recorded in {folder}")
            continue
        is_own = folder == own_folder
        prints_result = 0 in ranks or (is_own and call.rank.global_rank == 0)
        if prints_result and ranks:
            warn(f"recorded in {folder}")
        call.finalize_later(outcome, prints_result, folder, ranks)
    finalizer.finalize()


def drop_if_untrained(job_folder: Path, since: float) -> bool:
    """For a node whose ranks have joined the job of another node's `run`, so that its own has only a launcher.

    A folder that has any step, any GPU in use or anything from before `since` is a job of its own, and stays.
    """
    streams = call_within(_LAST_RANKS_S, partial(read_streams, job_folder))
    if streams is None or any(stream.start.unix_time < since or stream.start.subject == CALL for stream in streams):
        return False
    if any(facts.first_step_at or facts.held_gpus or facts.is_live for facts in map(Facts.of, streams)):
        return False
    shutil.rmtree(job_folder, ignore_errors=True)
    return True


def _goes_on_here(folder: Path, ranks: set[int]) -> bool:
    """Whether one of the `ranks` below the command has outlived it. That one then finalizes the job."""
    job = Job.of(stream for rank in ranks for stream in read_streams(folder, rank))
    return any(facts.is_live and facts.process[0] == socket.gethostname() for facts in job.last_attempt)


def _wait_for_ends(folder: Path, ranks: set[int]) -> None:
    """Of the streams whose process has died. One that goes on in the background is not waited for."""
    deadline = time.monotonic() + _LAST_RANKS_S
    for rank in ranks:
        while time.monotonic() < deadline:
            if all(stream.outcome or stream.is_live for stream in read_streams(folder, rank)):
                break
            time.sleep(_CHECK_PERIOD_S)
