"""Gives a script's monitor its place in MLflow: the run that the script opens, or else a new one.

A late join loses nothing, since a tracker gets the whole recording. So the only cost of waiting for the
script is that the charts are not live yet.
"""

import functools
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from itwin_profile.common.threads import sleep
from itwin_profile.integrations.callback_session import has_seen_a_trainer
from itwin_profile.launch.trainers import may_build_trainer
from itwin_profile.loggers.mlflow.logger import MLFlowLogger
from itwin_profile.loggers.mlflow.target import MLflowTarget, configured_tracking_uri
from itwin_profile.monitor.launched import LaunchedMonitor
from itwin_profile.recording.events import read_last
from itwin_profile.recording.layout import StreamFiles, rank_folder, stream_ids

JOIN_TIMEOUT_S = 30.0
_START_SKEW_S = 5.0


class RunJoiner:
    """Gives a script's monitor a run of our own if the script opens none. `default` is for one with no tracker.

    Rank 0 chooses, and leaves a note in the job's folder. Ranks on other disks find its run by tag.
    """

    def __init__(self, monitor: LaunchedMonitor, default: MLflowTarget) -> None:
        self._monitor, self._runs, self._default = monitor, monitor.runs, default
        self._job_folder = Path(monitor.settings.savedir, monitor.job.job_id)
        self._note = self._job_folder / "mlflow-run.json"
        self._leads = monitor.rank.global_rank == 0
        self._noted: MLflowTarget | None = None
        self._started_at = time.time()

    def recall(self, first_stream_id: str) -> None:
        """Look up where the launch's previous process has delivered this job."""
        folder, own = rank_folder(self._job_folder, 0), self._monitor.files
        earlier = [each for each in stream_ids(folder) if first_stream_id < each < (own.stream_id if own else "")]
        if earlier and self._leads and (event := read_last(StreamFiles(folder, earlier[-1]).events, "tracker")):
            self._runs.earlier = MLflowTarget.from_json(event)

    def check(self) -> None:
        """Call it every so often while the script runs."""
        if self._runs.target is None:
            self._runs.fall_back_on(self._own_target())
        if not self._leads:
            self._follow_note()
        if self._runs.target is None and self._is_overdue():
            self._runs.choose(self._own_target())
        self._write_note(self._runs.settled_target)

    def finalize(self, failed: bool) -> None:
        """The script has ended."""
        deadline = time.monotonic() + (0 if failed or self._leads else self._wait_for_note_s())
        while not self._leads and not self._follow_note() and not self._runs.target and time.monotonic() < deadline:
            sleep(0.1)
        self._runs.choose(self._own_target())
        self._write_note(self._runs.target)

    def _is_overdue(self) -> bool:
        # A Trainer may yet bring a run of its own.
        awaits_trainer = may_build_trainer() and not has_seen_a_trainer(self._monitor)
        if time.time() - self._started_at < JOIN_TIMEOUT_S or awaits_trainer:
            return False
        if self._leads:
            return not _may_use_mlflow()
        return not self._shares_disk_with_rank_0() and configured_tracking_uri() is not None

    def _wait_for_note_s(self) -> float:
        settings = self._monitor.settings
        if settings.offline or not self._shares_disk_with_rank_0():
            return 0.0
        return settings.flush_timeout if configured_tracking_uri() else settings.finish_timeout

    def _shares_disk_with_rank_0(self) -> bool:
        return rank_folder(self._job_folder, 0).exists()

    def _own_target(self) -> MLflowTarget:
        if self._runs.earlier is not None:
            return self._runs.earlier
        target = MLFlowLogger().target if configured_tracking_uri() else self._default
        return target.joining_active_run(self._monitor.rank)

    def _write_note(self, target: MLflowTarget | None) -> None:
        if self._leads and self._monitor.rank.world_size > 1 and target is not None and target != self._noted:
            with suppress(OSError):
                self._note.write_text(json.dumps(target.for_all_ranks().to_json()))
                self._noted = target

    def _follow_note(self) -> bool:
        with suppress(OSError, ValueError):  # Not there, or half written.
            if self._note.stat().st_mtime > self._started_at - _START_SKEW_S:  # Else an earlier launch left it.
                target = MLflowTarget.from_json(json.loads(self._note.read_text()))
                self._runs.choose(target, replaces=target.needs_new_run)
                return True
        return False


def _may_use_mlflow() -> bool:
    """Whether it is imported, or any of the user's own modules names it."""
    if "mlflow" in sys.modules:
        return True
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType)
    return any(_is_users_and_names_mlflow(file) for file in files if isinstance(file, str))


@functools.cache
def _is_users_and_names_mlflow(file: str) -> bool:
    if "-packages/" in file or file.startswith((sys.base_prefix + "/lib", str(Path(__file__).parents[1]))):
        return False
    with suppress(OSError):
        return b"mlflow" in Path(file).read_bytes().lower()
    return False
