"""Moves one stream to one destination: `MLflowExporter` to a worker run, `LoggerExporter` to any other logger."""

import functools
import pickle
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from itwin_profile.common.retry import FailurePolicy
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.progress import DeliveryProgress, find_progress, new_progress
from itwin_profile.delivery.series import SeriesOffset
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.entries import Artifact, Entry, Metrics, Params, Tags, with_prefix
from itwin_profile.loggers.mlflow.client import Run, connect
from itwin_profile.loggers.mlflow.runs import MADE_TAG, RunNotThereYetError, RunTree
from itwin_profile.loggers.mlflow.writer import RunWriter, legal_key
from itwin_profile.recording.layout import stream_ids

TRACKER = "MLflow"  # its name among the destinations
_UPLOADED_TAG = "itwin_profile.uploaded."
_PARAM_TAG = "itwin_profile."  # before the name of a param of ours, in a run that the user made
_ITWINAI_WORKER_PARAM = "distributed_strategy"  # which itwinai's trainer logs before it trains


class Exporter(Protocol):
    """After any failure it can be asked again, and sends nothing twice."""

    def export(self, has_ended: bool) -> None:
        """Send all that is new. `has_ended` says that nothing more will be written."""

    def shutdown(self, outcome: str) -> None: ...


class MLflowExporter:
    """Sends metrics, params and tags, each batch with the stream's new position. `open_runs` may be slow, or fail."""

    def __init__(
        self,
        cursor: RecordingCursor,
        open_runs: Callable[[], RunTree],
        offset: Callable[[], SeriesOffset],
        policy: FailurePolicy,
    ) -> None:
        self._cursor, self._open_runs, self._offset, self._policy = cursor, open_runs, offset, policy
        self._progress: DeliveryProgress | None = None
        self.runs: RunTree | None = None
        self.exported_entries = 0

    @property
    def progress(self) -> DeliveryProgress:
        """After an `export` that has not failed."""
        assert self._progress is not None
        return self._progress

    def export(self, has_ended: bool) -> None:
        progress, self._progress = self._progress or self._resume(has_ended), None  # After a failure, ask again.
        assert self.runs is not None
        worker, job = (RunWriter(self.runs.client, run, self._policy) for run in (self.runs.worker, self.runs.job))
        for batch, position in () if progress.is_whole else self._cursor.batches(has_ended):
            if self.runs.has_own_span:
                batch = [entry for entry in batch if not isinstance(entry, Metrics)]
            batch = [progress.began_at.apply(entry) for entry in batch]
            reached, is_whole = progress.reached.after(batch), self._cursor.is_at_end
            progress = replace(progress, position=position, reached=reached, is_whole=is_whole)
            job.write([entry for entry in batch if isinstance(entry, Tags) and entry.on_job_too])
            worker.write([*(self._adapt(entry, worker.run, progress.users_tags) for entry in batch), progress.to_tag()])
            self.exported_entries += len(batch)
            if self._policy.skipped and not progress.has_refusals:
                worker.write([(progress := replace(progress, has_refusals=True)).to_tag()])
        if self._cursor.is_at_end and not progress.is_whole:
            worker.write([(progress := replace(progress, is_whole=True)).to_tag()])
        self._progress = progress

    def resend_missing(self, policy: FailurePolicy, history_ms: Callable[[str, str], set[int]]) -> int:
        """After the last `export`: send the points that the run lacks although its position has passed them.

        A tracker may have refused them, or been restored from a backup. One key shows whether it has lost any.
        `history_ms` gives the times of the points that a run has under a key. Returns how many were sent.
        """
        assert self.runs is not None
        if self.runs.has_own_span:
            return 0
        client, run, sent = self.runs.client, self.runs.worker, 0
        held_ms = functools.cache(lambda key: history_ms(run.run_id, legal_key(key)))
        for points in self._points():
            witnesses = [(next(iter(point.values)), point.timestamp_ms) for point in points]
            if self.progress.has_refusals or any(at_ms not in held_ms(key) for key, at_ms in witnesses):
                missing = [_without_held(point, held_ms) for point in points]
                RunWriter(client, run, policy).write(missing)
                sent += sum(bool(point.values) for point in missing)
        return sent

    def _points(self) -> Iterator[list[Metrics]]:
        """Each batch's, from the stream's beginning, as they are sent."""
        start = self._cursor.start
        for batch, _ in self._cursor.again(start).batches(has_ended=True):
            sent = (with_prefix(self.progress.began_at.apply(entry), start.settings.metric_prefix) for entry in batch)
            yield [entry for entry in sent if isinstance(entry, Metrics) and entry.values]

    def shutdown(self, outcome: str) -> None:
        assert self.runs is not None
        self.runs.end(outcome, time.time())

    def _adapt(self, entry: Entry, run: Run, users_tags: Collection[str]) -> Entry:
        if isinstance(entry, Params) and self._cursor.start.kind == "measurement" and not _takes_our_params(run):
            return Tags({_PARAM_TAG + key: value for key, value in entry.values.items()})
        if isinstance(entry, Tags):
            return Tags({key: value for key, value in entry.values.items() if key not in users_tags})
        return with_prefix(entry, self._cursor.start.settings.metric_prefix)

    def _resume(self, has_ended: bool) -> DeliveryProgress:
        if self.runs is None:
            self.runs = self._open_runs()
        else:
            self.runs.client = connect(self.runs.client.tracking_uri)  # New credentials may need the other client.
            now = self.runs.client.get_run(self.runs.worker.run_id)
            self.runs.worker.tags, self.runs.worker.params = now.tags, now.params
        files = self._cursor.files
        place = (self.runs.worker, files, self._cursor.start.kind, stream_ids(files.folder))
        progress = find_progress(*place)
        if tuple(progress.position if progress else (0, 0)) != self._cursor.position:  # A backup may have set it back.
            self._cursor = self._cursor.again(self._cursor.start)
        if progress is None:
            self.runs.reopen()
            return new_progress(*place, self._offset())
        if not progress.is_whole:
            self._cursor.advance(progress.position, has_ended)
        return progress


def _without_held(point: Metrics, held_ms: Callable[[str], set[int]]) -> Metrics:
    values = {key: value for key, value in point.values.items() if point.timestamp_ms not in held_ms(key)}
    return point._replace(values=values)


def _takes_our_params(run: Run) -> bool:
    """MLflow cannot change a param, so one of ours would make the script fail where it logs the same name.

    itwinai's trainer has logged its own by now, and its report needs ours beside them.
    """
    return MADE_TAG in run.tags or _ITWINAI_WORKER_PARAM in run.params


class ArtifactExporter:
    """Uploads what a trainer has logged as files. It runs apart from `MLflowExporter`, so no metric waits for it."""

    def __init__(self, cursor: RecordingCursor, runs: Callable[[], RunTree | None], policy: FailurePolicy) -> None:
        self._cursor, self._runs, self._policy = cursor, runs, policy
        self._tag = _UPLOADED_TAG + cursor.files.stream_id  # how many are there, up to the first that was skipped
        self._count = 0

    def export(self, has_ended: bool) -> None:
        for (entry,), _ in self._cursor.batches(has_ended, max_values=1):
            if not isinstance(entry, Artifact):
                continue
            if (runs := self._runs()) is None:
                raise RunNotThereYetError("the worker run has not been made")
            writer, uploaded = RunWriter(runs.client, runs.worker, self._policy), runs.worker.tags.get(self._tag, "0")
            if self._count >= int(uploaded):
                is_there = self._policy.attempt(f"the artifact {Path(entry.path).name}", partial(writer.upload, entry))
                if is_there and self._count == int(uploaded):
                    writer.write([Tags({self._tag: str(self._count + 1)})])
            self._count += 1

    def shutdown(self, outcome: str) -> None:
        pass


class LoggerExporter:
    """Feeds a logger, ours or anyone's. It opens the logger if that is closed, and closes only what it opened.

    `entries` yields what is new, and counts an entry as taken once the next is asked for.
    """

    def __init__(
        self,
        entries: Callable[[bool], Iterator[Entry]],
        load: Callable[[], Any],
        rank: int,
        job_id: Callable[[], str],
        policy: FailurePolicy,
        prefix: str | None = None,
    ) -> None:
        self._prefix = prefix
        self._entries, self._load, self._rank, self._job_id, self._policy = entries, load, rank, job_id, policy
        self._logger: Any = None
        self._has_opened = False
        self._calls_made = 0  # for the entry in hand, so that after a failure none is made twice

    def export(self, has_ended: bool) -> None:
        self._policy.is_patient = not has_ended
        for entry in self._entries(has_ended):
            prefix = self._prefix if getattr(self._open(), "takes_metric_prefix", True) else None
            for what, call in _log_calls(self._logger, with_prefix(entry, prefix))[self._calls_made :]:
                self._policy.attempt(what, call)
                self._calls_made += 1
            self._calls_made = 0

    def shutdown(self, outcome: str) -> None:
        if self._has_opened:
            if outcome != "returned" and isinstance(self._logger, Logger):
                self._logger.mark_failed()
            self._logger.destroy_logger_context()

    def _open(self) -> Any:
        if self._logger is None:
            logger = self._load()
            if not getattr(logger, "is_initialized", False) and hasattr(logger, "create_logger_context"):
                logger.worker_rank = self._rank
                logger.create_logger_context(rank=self._rank, job_id=self._job_id())
                self._has_opened = True
            self._logger = logger
        return self._logger


def load_logger(logger: Any) -> Any:
    """A logger that the trainer has pickled becomes the copy that receives the samples."""
    if isinstance(logger, bytes):
        logger = pickle.loads(logger)
        logger.is_initialized, logger.in_sampler = False, True
    return logger


def _log_calls(logger: Any, entry: Entry) -> list[tuple[str, Callable[[], object]]]:
    """One call for each key, so that a refused key costs no other, unless the logger takes whole samples."""
    if isinstance(entry, Metrics) and isinstance(logger, Logger) and type(logger).log_metrics is not Logger.log_metrics:
        return [("a sample", partial(logger.log_metrics, entry))]
    if not isinstance(entry, Metrics | Params):
        return []
    options = {"kind": "metric", "step": entry.step} if isinstance(entry, Metrics) else {"kind": "param"}
    return [(key, partial(logger.log, item=value, identifier=key, **options)) for key, value in entry.values.items()]
