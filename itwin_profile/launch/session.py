"""The measurement of one process of a script, from before its first line to after its last."""

import io
import os
import shutil
import tempfile
import time
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from itwin_profile.common.log import suppress_and_warn, warn
from itwin_profile.common.ranks import discover_rank
from itwin_profile.integrations.callback_session import MAKE_RUN_VARIABLE
from itwin_profile.launch.config import LaunchConfig, settings_as_environment
from itwin_profile.launch.joining import RunJoiner
from itwin_profile.launch.mailbox import Failure, Mailbox, NodeResult
from itwin_profile.launch.trainers import follow_trainers
from itwin_profile.loggers.entries import Tags
from itwin_profile.monitor import GPUMonitor
from itwin_profile.recording.job_id import identify_job
from itwin_profile.recording.layout import find_streams, rank_folder
from itwin_profile.settings import Settings

BEFORE_RANKS = "before-ranks"


class ScriptSession:
    """The monitor around one process of a script, and its notes to the launcher."""

    def __init__(self, plan: LaunchConfig) -> None:
        self._plan, self._pid = plan, os.getpid()
        self._settings, rank = Settings.resolve({}), discover_rank()
        job = identify_job(self._settings, rank)
        self._job_folder = Path(self._settings.savedir, job.job_id)
        self._earlier_streams = set(find_streams(self._job_folder, 0))  # of a job that this launch resumes
        self._rank = replace(rank, multi_node=False) if plan.is_on_one_machine else rank
        self._monitor = GPUMonitor([], rank=self._rank, job=job, resolved_settings=self._settings)
        self._joiner = RunJoiner(self._monitor, self._job_folder)
        self._mailbox: Mailbox | None = None
        self._delegated_to_lightning = False

    def begin(self) -> None:
        plan = self._plan
        with suppress_and_warn("the best checkpoint will not be reported"):
            self._mailbox = Mailbox(plan.mailbox or tempfile.mkdtemp(prefix="itwin-profile-"))
            self._mailbox.post_job_folder(self._job_folder)
            plan = replace(plan, mailbox=str(self._mailbox.folder))
        # Monitors that the script starts, and the ranks that it launches, add to this job.
        os.environ.update(settings_as_environment({"job_id": self._job_folder.name, "savedir": self._settings.savedir}))
        os.environ.update(plan.as_environment())
        follow_trainers(plan, self._notice_trainer)
        self._monitor.start()
        with suppress_and_warn("MLflow gets the samples only when the script ends"):
            self._joiner.start()

    def end(self, exit_code: int, error: str) -> None:
        if os.getpid() != self._pid:  # The script has forked.
            return
        if self._mailbox is not None and exit_code:
            node_rank = int(os.environ.get("GROUP_RANK", 0))
            message = f"rank {self._rank.global_rank} {error}"
            self._mailbox.post_failure(Failure(node_rank, exit_code, message, time.time()))
        elif self._mailbox is not None:
            self._mailbox.post_success()
        try:
            with suppress_and_warn("the job's last steps failed"):
                self._finalize(failed=exit_code != 0)
        finally:
            if self._mailbox is not None and self._plan.mailbox is None:
                shutil.rmtree(self._mailbox.folder, ignore_errors=True)

    def _finalize(self, failed: bool) -> None:
        if not self._delegated_to_lightning:
            self._joiner.finalize(failed)
            self._monitor.stop(failed)
        if self._mailbox is not None and self._rank.local_rank == 0:
            if self._delegated_to_lightning and not failed:  # Lightning does not wait for the ranks that it launched.
                self._mailbox.wait_for_busy_ranks(self._settings.flush_timeout + self._settings.finish_timeout)
            if (result := self._mailbox.result) is not None:
                _log_result(result, self._job_folder, self._rank.global_rank)
                if self._plan.mailbox is None:  # Else the launcher prints it.
                    warn(str(result))
        self._monitor.finish()

    def _notice_trainer(self, trainer: Any) -> None:
        """Where Lightning launches the ranks, this process is not the single rank that we took it for."""
        if trainer.world_size <= self._rank.world_size or self._rank.world_size > 1 or self._delegated_to_lightning:
            return
        self._delegated_to_lightning = True
        search_path = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
        os.environ.update({"PYTHONPATH": os.pathsep.join(filter(None, search_path)), MAKE_RUN_VARIABLE: "1"})
        self._joiner.cancel()
        with redirect_stderr(io.StringIO()):  # Its closing line would read as the job's result.
            self._monitor.stop()
        if not self._monitor.has_tracker:
            self._set_recording_aside()

    def _set_recording_aside(self) -> None:
        """It is kept, but out of the job: the other ranks have no such part."""
        aside = rank_folder(self._job_folder / BEFORE_RANKS, 0)
        for stream in set(find_streams(self._job_folder, 0)) - self._earlier_streams:
            aside.mkdir(parents=True, exist_ok=True)
            for path in list(stream.folder.glob(f"{stream.stream_id}.*")):
                path.rename(aside / path.name)


def _log_result(result: NodeResult, job_folder: Path, global_rank: int) -> None:
    """Through the recording, so that `sync` delivers it where the tracker cannot be reached now."""
    from itwin_profile.delivery.finalize import recorded_target
    from itwin_profile.delivery.trainer_log import TrainerLog
    from itwin_profile.recording.reader import read_streams

    streams = read_streams(job_folder, global_rank)
    if result.best_model_path is None or (target := recorded_target(streams)) is None:
        return
    start, prefix = streams[-1].start, f"node_{result.node_rank}/" if result.node_rank else ""
    facts = {name: getattr(result, name) for name in ("monitor", "best_model_score", "best_model_path")}
    log = TrainerLog(target, start.settings, start.rank, start.job, start.strategy, warn)
    log.write(Tags({prefix + name: str(value) for name, value in facts.items() if value is not None}, on_job_too=True))
    log.close(failed=False)
    log.end_uploads(is_waiting=False)
