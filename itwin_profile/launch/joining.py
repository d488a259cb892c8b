"""Gives a script's monitor its place in MLflow: the run that the script opens, or else a new one.

A late join loses nothing, since a tracker gets the whole recording. So the only cost of waiting for the
script is that the charts are not live yet.
"""

import functools
import json
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from itwin_profile.common.log import suppress_and_warn
from itwin_profile.integrations.callback_session import has_seen_a_trainer
from itwin_profile.launch.imports import after_import
from itwin_profile.launch.trainers import may_build_trainer
from itwin_profile.loggers.mlflow.logger import MLFlowLogger
from itwin_profile.loggers.mlflow.target import MLflowTarget, configured_tracking_uri, resolve_target
from itwin_profile.monitor import GPUMonitor
from itwin_profile.recording.layout import rank_folder

JOIN_TIMEOUT_S = 30.0
_CHECK_PERIOD_S = 0.5
_START_SKEW_S = 5.0


class RunJoiner:
    """Attaches a script's monitor to MLflow once its run is known.

    Rank 0 chooses, and leaves a note in the job's folder. Ranks on other disks find its run by tag.
    """

    def __init__(self, monitor: GPUMonitor, job_folder: Path) -> None:
        self._monitor, self._job_folder, self._note = monitor, job_folder, job_folder / "mlflow-run.json"
        self._leads = monitor.rank.global_rank == 0
        self._default = MLFlowLogger().target  # Now: the script may change the working directory.
        self._opened: MLflowTarget | None = None
        self._started_at = time.time()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="itwin-profile-joiner", daemon=True)

    def start(self) -> None:
        after_import("mlflow.tracking.fluent", self._follow_start_run)
        self._thread.start()

    def cancel(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join(self._monitor.settings.flush_timeout)

    def finalize(self, failed: bool) -> None:
        """The script has ended."""
        self.cancel()
        if self._monitor.has_tracker:
            return
        if self._leads:
            self._join(self._opened or self._own_target())
            return
        deadline = time.monotonic() + (0 if failed else self._wait_for_note_s())
        while (target := self._read_note()) is None and time.monotonic() < deadline:
            time.sleep(0.1)
        if target or not failed:  # A failed rank must not hold the job up for a run that rank 0 makes at its end.
            self._join(target or self._own_target())

    def _wait_for_note_s(self) -> float:
        settings = self._monitor.settings
        if settings.offline or not self._shares_disk_with_rank_0():
            return 0.0
        return settings.flush_timeout if configured_tracking_uri() else settings.finish_timeout

    def _shares_disk_with_rank_0(self) -> bool:
        return rank_folder(self._job_folder, 0).exists()

    def _run(self) -> None:
        with suppress_and_warn("MLflow gets the samples only when the script ends"):
            while not self._is_over.wait(_CHECK_PERIOD_S) and not self._monitor.has_tracker:
                if (target := self._choose()) is not None:
                    self._join(target)

    def _choose(self) -> MLflowTarget | None:
        is_late = time.time() - self._started_at > JOIN_TIMEOUT_S
        # A Trainer may yet bring a run of its own, or more ranks.
        awaits_trainer = may_build_trainer() and not has_seen_a_trainer(self._monitor)
        if not self._leads:
            is_alone = is_late and not awaits_trainer and not self._shares_disk_with_rank_0()
            return self._read_note() or (self._own_target() if is_alone and configured_tracking_uri() else None)
        if self._opened is not None:
            return self._opened if is_late or not awaits_trainer else None
        return self._own_target() if is_late and not awaits_trainer and not _may_use_mlflow() else None

    def _own_target(self) -> MLflowTarget:
        return MLFlowLogger().target if configured_tracking_uri() else self._default

    def _join(self, target: MLflowTarget) -> None:
        self._monitor.attach(target)
        if self._leads and self._monitor.rank.world_size > 1:
            with suppress(OSError):
                self._note.write_text(json.dumps(target.for_all_ranks().to_json()))

    def _read_note(self) -> MLflowTarget | None:
        with suppress(OSError, ValueError):  # Not there, or half written.
            if self._note.stat().st_mtime > self._started_at - _START_SKEW_S:  # Else an earlier launch left it.
                return MLflowTarget.from_json(json.loads(self._note.read_text()))
        return None

    def _follow_start_run(self, fluent: ModuleType) -> None:
        """Asking from our thread would not do: the active run is per thread, and may be brief."""
        start_run = fluent.start_run

        @functools.wraps(start_run)
        def start_and_tell(*args: Any, **kwargs: Any) -> Any:
            run = start_run(*args, **kwargs)
            with suppress_and_warn("cannot join the script's MLflow run"):
                self._opened = self._opened or resolve_target(None, self._monitor.rank)
            return run

        vars(fluent)["start_run"] = start_and_tell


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
