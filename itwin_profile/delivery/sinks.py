"""Each sink moves one stream's feed to one destination, and can be asked again after any failure."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol

from itwin_profile.delivery.feed import Continuation, Feed, Position, continuation_on_disk
from itwin_profile.delivery.run_tree import RunTree
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.entries import Entry, Metrics, Params, Tags
from itwin_profile.loggers.mlflow_client import RunWriter, connect
from itwin_profile.loggers.mlflow_target import MLflowTarget

_PROGRESS_TAG = "itwin_profile.delivered."


class Sink(Protocol):
    def deliver(self, has_ended: bool) -> None:
        """Deliver all that is new."""

    def close(self, outcome: str) -> None: ...


class MLflowSink:
    """Keeps its position in a tag of the run, sent with each batch, so that any process can carry on."""

    def __init__(self, feed: Feed, target: MLflowTarget, takes_over: bool = False) -> None:
        self._feed, self._target = feed, target
        self.takes_over = takes_over
        self._tag = _PROGRESS_TAG + feed.files.stream_id
        self._writer: RunWriter | None = None
        self._began_at: Continuation = Continuation()
        self._reached: Continuation = Continuation()
        self.tree: RunTree | None = None
        self.on_batch: Callable[[list[Entry]], None] = lambda batch: None

    def deliver(self, has_ended: bool) -> None:
        writer, self._writer = self._writer or self._open(has_ended), None  # After a failure, ask what arrived.
        assert self.tree is not None
        for batch, position in self._feed.batches(has_ended):
            batch = [self._began_at.apply(entry) for entry in batch]
            reached = self._reached.after(batch)
            job_tags = [entry for entry in batch if isinstance(entry, Tags) and entry.on_job_too]
            RunWriter(writer.client, self.tree.job).write(job_tags)
            progress = {"position": position, "began_at": asdict(self._began_at), "reached": asdict(reached)}
            writer.write([*batch, Tags({self._tag: json.dumps(progress, separators=(",", ":"))})])
            self._reached = reached
            self.on_batch(batch)
        self._writer = writer

    def close(self, outcome: str, unix_time: float | None = None) -> None:
        assert self.tree is not None
        self.tree.end(outcome, unix_time or time.time())

    def _open(self, has_ended: bool) -> RunWriter:
        client = connect(self._target.tracking_uri)
        tree = self.tree = RunTree(client, self._target, self._feed.start, self.takes_over)
        streams = {
            key: json.loads(value) for key, value in tree.worker.data.tags.items() if key.startswith(_PROGRESS_TAG)
        }
        if own := streams.get(self._tag):
            self._began_at, self._reached = Continuation(**own["began_at"]), Continuation(**own["reached"])
            self._feed.advance(own["position"], has_ended)
        else:
            tree.reopen()
            began_at = continuation_on_disk(self._feed)
            for other in streams.values():  # Earlier calls may have run on another machine.
                began_at = began_at.furthest(Continuation(**other["reached"]))
            self._began_at = self._reached = began_at
        return RunWriter(client, tree.worker)


class Receiver(Protocol):
    def receive(self, entry: Entry) -> None: ...

    def close(self, outcome: str) -> None: ...


class EntrySink:
    """Hands entries over one by one, and reports its position so that a restarted sampler can carry on."""

    def __init__(self, feed: Feed, receiver: Receiver, position: Position, report: Callable[[Position], None]) -> None:
        self._feed, self._receiver, self._report = feed, receiver, report
        self._resume_at = position
        self._began_at: Continuation | None = None

    def deliver(self, has_ended: bool) -> None:
        if self._began_at is None:
            self._began_at = continuation_on_disk(self._feed)
            self._feed.advance(self._resume_at, has_ended)
        for (entry,), position in self._feed.batches(has_ended, most_values=1):
            self._receiver.receive(self._began_at.apply(entry))
            self._report(position)

    def close(self, outcome: str) -> None:
        self._receiver.close(outcome)


class LoggerReceiver:
    """Feeds a logger, ours or anyone's. It opens the logger if that is closed, and closes only what it opened."""

    def __init__(self, load: Callable[[], Any], rank: int, job_id: str) -> None:
        self._load, self._rank, self._job_id = load, rank, job_id
        self._logger: Any = None
        self._has_opened = False

    def receive(self, entry: Entry) -> None:
        logger = self._open()
        if isinstance(entry, Metrics) and isinstance(logger, Logger):
            logger.log_metrics(entry)
        elif isinstance(entry, Metrics):
            Logger.log_metrics(logger, entry)
        elif isinstance(entry, Params):
            for name, value in entry.values.items():
                logger.log(item=value, identifier=name, kind="param")

    def close(self, outcome: str) -> None:
        if self._has_opened:
            if outcome != "returned" and isinstance(self._logger, Logger):
                self._logger.mark_failed()
            self._logger.destroy_logger_context()

    def _open(self) -> Any:
        if self._logger is None:
            logger = self._load()
            if not getattr(logger, "is_initialized", False) and hasattr(logger, "create_logger_context"):
                logger.worker_rank = self._rank
                logger.create_logger_context(rank=self._rank, job_id=self._job_id)
                self._has_opened = True
            self._logger = logger
        return self._logger
