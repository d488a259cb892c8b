"""Sends a trainer's own logging through the recording, so that a dead tracker cannot stall it."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from itwin_profile.common.log import Warn
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.common.retry import FailurePolicy
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.exporters import TRACKER, ArtifactExporter, MLflowExporter
from itwin_profile.delivery.series import SeriesOffset
from itwin_profile.delivery.worker import FAILED_RANK_WAIT_S, TRACKER_PERIOD_S, ExportWorker, flush
from itwin_profile.loggers.entries import Artifact, Entry, log_event
from itwin_profile.loggers.mlflow.client import connect, needs_sdk
from itwin_profile.loggers.mlflow.runs import RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.events import Start
from itwin_profile.recording.layout import StreamFiles, make_job_folder, new_id, rank_folder
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.settings import Settings


class TrainerLog:
    """A `RunLog` that makes and ends the rank's runs in the background."""

    def __init__(
        self, target: MLflowTarget, settings: Settings, rank: Rank, job: JobIdentity, strategy: str, warn: Warn
    ) -> None:
        self.target = replace(target, owns_runs=False)
        self._has_metrics, self._outcome = False, ""
        self._settings, self._has_peers = settings, rank.world_size > 1
        self._has_waited = False
        self._began_at = time.monotonic()
        job_folder = Path(settings.savedir) / job.job_id
        self._writer = StreamWriter(StreamFiles(rank_folder(job_folder, rank.global_rank), new_id()), warn)
        self.files = self._writer.files
        start = Start("log", job, rank, time.time(), socket.gethostname(), os.getpid(), strategy, settings)
        self._writer.start(start)
        self._writer.event("tracker", **(target := target.with_source_tags()).to_json())
        self._runs: RunTree | None = None
        self._workers: list[ExportWorker] = []
        if not target.reason_to_only_record(settings, rank):
            # Now, or the import would take the interpreter from the first training steps.
            import_module("mlflow" if needs_sdk(target.tracking_uri) else "requests")
            cursor = partial(RecordingCursor.of_writer, self._writer, start)
            policy, artifact_policy = FailurePolicy(TRACKER, warn), FailurePolicy(f"{TRACKER}'s artifact store", warn)
            metrics = MLflowExporter(cursor(), partial(self._open_runs, target, start), SeriesOffset, policy)
            self._workers = [
                ExportWorker(metrics, TRACKER_PERIOD_S, policy),
                ExportWorker(ArtifactExporter(cursor(), lambda: self._runs, artifact_policy), 1.0, artifact_policy),
            ]

    def _open_runs(self, target: MLflowTarget, start: Start) -> RunTree:
        self._runs = RunTree(connect(target.tracking_uri), target, start)
        return self._runs

    @property
    def run_id(self) -> str | None:
        return self._run_ids()[1]

    @property
    def job_run_id(self) -> str | None:
        return self._run_ids()[0]

    def _run_ids(self) -> tuple[str | None, str | None]:
        """The first to ask waits up to `start_timeout` for the runs to be made."""
        deadline = time.monotonic() + (self._settings.start_timeout if self._workers and not self._has_waited else 0)
        self._has_waited = True
        while self._runs is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return (self._runs.job.run_id, self._runs.worker.run_id) if self._runs else (None, None)

    def write(self, entry: Entry) -> None:
        if isinstance(entry, Artifact) and Path(entry.path).is_relative_to(self.files.folder):
            entry = entry._replace(path=str(Path(entry.path).relative_to(self.files.folder)))  # It may be moved.
        self._writer.event(**log_event(entry))

    @contextmanager
    def staging_folder(self) -> Iterator[Path]:
        folder = self.files.artifacts / new_id()
        try:
            make_job_folder(self.files.folder.parent, self._settings.private_recording)
            folder.mkdir(parents=True)
        except OSError:
            folder = Path(tempfile.mkdtemp(prefix="itwin-profile-"))
        yield folder

    def close(self, failed: bool) -> None:
        outcome = "raised" if failed else "returned"
        self._writer.end(outcome, time.monotonic() - self._began_at)
        self.files = self._writer.close()
        self._has_waited = True
        self._outcome = outcome
        timeout_s = FAILED_RANK_WAIT_S if failed and self._has_peers else self._settings.flush_timeout
        self._has_metrics = bool(self._workers) and not flush(self._workers[:1], outcome, timeout_s)

    def end_uploads(self, is_waiting: bool) -> bool:
        """After `close`. Wait only where no finalizer will upload the rest. Returns whether MLflow has everything."""
        timeout_s = self._settings.finish_timeout if is_waiting and self._has_metrics else 0.0
        return not flush(self._workers[1:], self._outcome, timeout_s) and self._has_metrics
