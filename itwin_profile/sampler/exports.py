"""The sampler's export workers: one for MLflow, and one for each other member of the `LoggersCollection`."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.retry import FailurePolicy
from itwin_profile.delivery.cursor import Position, RecordingCursor
from itwin_profile.delivery.exporters import TRACKER, LoggerExporter, load_logger
from itwin_profile.delivery.pending import PendingJob, plan
from itwin_profile.delivery.series import SeriesOffset, offset_on_disk
from itwin_profile.delivery.worker import INCOMPLETE, TRACKER_PERIOD_S, ExportWorker, flush, sync_notice
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.entries import Entry, Metrics, Params
from itwin_profile.loggers.mlflow.client import configure_helper_process, connect
from itwin_profile.loggers.mlflow.runs import RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.events import CALL, SCRIPT, Start
from itwin_profile.sampler.channel import Channel, TrainerChannel
from itwin_profile.sampler.protocol import COLLECTOR, Attach, Delivered, Relayed, Track
from itwin_profile.sampler.recorder import Recorder
from itwin_profile.sampler.tracker import TrackerExporter


class ExportManager:
    """Gives each destination a cursor in this call's stream, and a thread."""

    def __init__(self, recorder: Recorder, start: Start, channel: Channel) -> None:
        self._recorder, self._start, self._channel = recorder, start, channel
        self._workers: list[ExportWorker] = []
        self._target: MLflowTarget | None = None  # as the trainer has told it
        self._takes_over = False
        self._tracker: TrackerExporter | None = None
        self._offset = functools.cache(self._find_offset)

    @property
    def has_tracker(self) -> bool:
        return self._target is not None and self._reason_to_only_record() is None

    def attach(self, message: Attach | Track) -> None:
        if isinstance(message, Track):
            self._track(message)
            return
        name, destination, position = message
        policy, settings = FailurePolicy(name, self._channel.warn), self._start.settings
        cursor = RecordingCursor.of_writer(self._recorder.writer, self._start)
        if name == COLLECTOR:
            self._recorder.on_statistics = _Relay(name, self._channel).log_metrics
        else:
            entries = partial(self._entries, name, cursor, position)
            load = partial(load_logger, _Relay(name, self._channel) if destination is None else destination)
            feeder = LoggerExporter(
                entries,
                load,
                self._start.rank.global_rank,
                lambda: self._start.job.job_id,
                policy,
                settings.metric_prefix,
            )
            self._workers.append(ExportWorker(feeder, min(settings.logged_interval_s, 1.0), policy))

    def take_over(self, is_urgent: bool) -> None:
        """The trainer is going, and will make no run any more. If `is_urgent`, do not wait for the first rank's."""
        first_rank = self._target.first_rank if self._target else 0
        self._takes_over = is_urgent or self._start.rank.global_rank == first_rank

    def flush(self, outcome: str, deadline: float) -> list[str]:
        """Deliver the rest, and return the destinations that did not get it by `deadline`."""
        return flush(self._workers, outcome, deadline - time.monotonic())

    def finalize(self, job_folder: Path, deadline: float, on_totals: Callable[[], None]) -> None:
        """Do the finalizer's work, for a trainer that starts none."""
        if self._target is None:
            return
        if reason := self._reason_to_only_record():
            if self._start.rank.local_rank == 0:
                self._channel.warn(sync_notice(reason, job_folder))
            return
        ranks, is_below_command = frozenset([self._start.rank.global_rank]), self._start.subject == SCRIPT
        job = PendingJob(job_folder, ranks, self._target.tracking_uri, 0.0, {}, is_below_command=is_below_command)
        has_totals = threading.Event()

        def run() -> None:
            with suppress_and_log("cannot finalize the job"):
                self._finalize(job, has_totals, on_totals)

        (thread := threading.Thread(target=run, name="itwin-profile-finalizer", daemon=True)).start()
        thread.join(max(deadline - time.monotonic(), 0))
        if not has_totals.is_set():
            self._channel.warn(sync_notice(INCOMPLETE, job_folder))

    def _finalize(self, job: PendingJob, has_totals: threading.Event, on_totals: Callable[[], None]) -> None:
        from itwin_profile.delivery.finalize import JobFinalizer

        uri, reason, has_last_word = plan(job)
        if reason:
            self._channel.warn(sync_notice(reason, job.folder))
        finalizer = uri and JobFinalizer(job.folder, job.ranks, uri, self._channel.warn, writes_totals=has_last_word)
        if finalizer:
            finalizer.deliver_totals()
        has_totals.set()
        on_totals()
        if finalizer:
            finalizer.deliver_artifacts()

    def _reason_to_only_record(self) -> str | None:
        return (
            self._target.early_reason_to_only_record(self._start.settings, self._start.rank) if self._target else None
        )

    def _track(self, message: Track) -> None:
        self._target = message.target and message.target.with_source_tags()
        if self._target is not None:
            self._recorder.event_log.event("tracker", **self._target.to_json())
        if self._tracker is not None:
            self._tracker.trainers_target = self._target if self.has_tracker else None
        elif self.has_tracker:
            policy, devices = FailurePolicy(TRACKER, self._channel.warn), self._recorder.devices
            cursor = RecordingCursor.of_writer(self._recorder.writer, self._start)
            self._tracker = TrackerExporter(cursor, self._open_runs, self._offset, lambda: devices.has_own_work, policy)
            self._tracker.trainers_target = self._target
            self._workers.append(ExportWorker(self._tracker, TRACKER_PERIOD_S, policy))

    def _open_runs(self, target: MLflowTarget, number: int) -> RunTree:
        if isinstance(self._channel, TrainerChannel):
            configure_helper_process(target.tracking_uri)
        return RunTree(connect(target.tracking_uri), target, self._start, self._takes_over, number)

    def _entries(self, name: str, cursor: RecordingCursor, resume_at: Position, has_ended: bool) -> Iterator[Entry]:
        cursor.advance(resume_at, has_ended)
        for (entry,), position in cursor.batches(has_ended, max_values=1):
            yield self._offset().apply(entry)
            self._channel.send(Delivered(name, position))

    def _find_offset(self) -> SeriesOffset:
        """It is recorded, so that the next call need not look further back than this one."""
        if self._start.subject != CALL:  # Its folder may hold launchers and helpers, and each process has its loggers.
            return SeriesOffset()
        offset = offset_on_disk(self._recorder.writer.files, self._start)
        self._recorder.event_log.event("series", **asdict(offset))
        return offset


class _Relay(Logger):
    """Sends entries back, for a logger that must stay in the trainer."""

    takes_metric_prefix = False  # It is added there.

    def __init__(self, name: str, channel: Channel) -> None:
        self._name, self._channel = name, channel

    def log(self, item: Any, identifier: str, *args: Any, **kwargs: Any) -> None:
        self._channel.send(Relayed(self._name, Params({identifier: item})))

    def log_metrics(self, metrics: Metrics) -> None:
        self._channel.send(Relayed(self._name, metrics))
