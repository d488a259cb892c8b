"""Sends a trainer's own logging through the recording, so that a dead tracker cannot stall it."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from itwin_profile.delivery.courier import TRACKER_PERIOD_S, Courier
from itwin_profile.delivery.feed import Feed, log_event
from itwin_profile.delivery.routing import reason_to_only_record, record_target
from itwin_profile.delivery.sinks import MLflowSink
from itwin_profile.loggers.entries import Artifact, Entry
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.messages import TRACKER
from itwin_profile.notices import Notify
from itwin_profile.ranks import JobIdentity, Rank
from itwin_profile.recording.events import Start
from itwin_profile.recording.layout import StreamFiles, new_id, rank_folder
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.settings import Settings


class TrainerLog:
    """A `RunLog` that makes and ends the rank's runs in the background."""

    def __init__(
        self, target: MLflowTarget, settings: Settings, rank: Rank, job: JobIdentity, strategy: str, notify: Notify
    ) -> None:
        self.target = replace(target, owns_runs=False)
        self.is_delivered = False
        self._settings = settings
        self._has_waited = False
        self._began_at = time.monotonic()
        job_folder = Path(settings.savedir) / job.job_id
        self._writer = StreamWriter(StreamFiles(rank_folder(job_folder, rank.global_rank), new_id()), notify)
        self.files = self._writer.files
        start = Start("log", job, rank, time.time(), socket.gethostname(), os.getpid(), strategy, settings)
        self._writer.start(start)
        record_target(self._writer, target)
        self._sink = MLflowSink(Feed.of_writer(self._writer, start), target)
        self._courier = None
        if not reason_to_only_record(target, settings, rank):
            import_module("mlflow")  # Now, or the import would take the interpreter from the first training steps.
            self._courier = Courier(TRACKER, self._sink, TRACKER_PERIOD_S, notify, persists=True)

    @property
    def run_id(self) -> str | None:
        return self._run_ids()[1]

    @property
    def job_run_id(self) -> str | None:
        return self._run_ids()[0]

    def _run_ids(self) -> tuple[str | None, str | None]:
        """The first to ask waits up to `start_timeout` for the runs to be made."""
        deadline = time.monotonic() + (self._settings.start_timeout if self._courier and not self._has_waited else 0)
        self._has_waited = True
        while self._sink.tree is None and time.monotonic() < deadline:
            time.sleep(0.02)
        tree = self._sink.tree
        return (tree.job.info.run_id, tree.worker.info.run_id) if tree else (None, None)

    def write(self, entry: Entry) -> None:
        if isinstance(entry, Artifact) and Path(entry.path).is_relative_to(self.files.folder):
            entry = entry._replace(path=str(Path(entry.path).relative_to(self.files.folder)))  # It may be moved.
        self._writer.event(**log_event(entry))

    @contextmanager
    def staging_folder(self) -> Iterator[Path]:
        folder = self.files.artifacts / new_id()
        try:
            folder.mkdir(parents=True)
        except OSError:
            folder = Path(tempfile.mkdtemp(prefix="itwin-profile-"))
        yield folder

    def close(self, failed: bool) -> None:
        outcome = "raised" if failed else "returned"
        self._writer.event("end", outcome=outcome, elapsed_s=time.monotonic() - self._began_at)
        self.files = self._writer.close()
        self._has_waited = True
        if self._courier is not None:
            self._courier.end(outcome)
            self.is_delivered = self._courier.wait(time.monotonic() + self._settings.flush_timeout)
