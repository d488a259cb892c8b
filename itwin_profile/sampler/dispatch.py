"""The sampler's couriers: one for MLflow, and one for each other logger."""

import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from itwin_profile.delivery.courier import TRACKER_PERIOD_S, Courier
from itwin_profile.delivery.feed import Feed, Position
from itwin_profile.delivery.routing import reason_to_only_record, record_target
from itwin_profile.delivery.sinks import EntrySink, LoggerReceiver, MLflowSink, Receiver
from itwin_profile.loggers.entries import Entry
from itwin_profile.loggers.mlflow_target import MLflowTarget
from itwin_profile.messages import TRACKER, Attach, Delivered, Relayed
from itwin_profile.notices import Notify
from itwin_profile.recording.events import Start
from itwin_profile.recording.layout import StreamFiles
from itwin_profile.recording.writer import StreamWriter


class Dispatch:
    def __init__(self, writer: StreamWriter, start: Start, notify: Notify, send: Callable[[object], None]) -> None:
        self._writer, self._start, self._notify, self._send = writer, start, notify, send
        self._couriers: list[Courier] = []
        self._sink: MLflowSink | None = None
        self.target: MLflowTarget | None = None  # None also where the tracker is not to be contacted

    def attach(self, message: Attach) -> None:
        name, destination, position = message
        if isinstance(destination, MLflowTarget):
            self.add_tracker(destination)
        elif destination is None:
            self._add(name, _Relay(name, self._send), position)
        else:
            self.add_logger(name, lambda: _unpickle_logger(destination), position)

    def add_tracker(self, target: MLflowTarget) -> None:
        record_target(self._writer, target)
        if not reason_to_only_record(target, self._start.settings, self._start.rank):
            self.target, self._sink = target, MLflowSink(Feed.of_writer(self._writer, self._start), target)
            self._couriers.append(Courier(TRACKER, self._sink, TRACKER_PERIOD_S, self._notify, persists=True))

    def add_logger(self, name: str, load: Callable[[], Any], position: Position = (0, 0)) -> None:
        self._add(name, LoggerReceiver(load, self._start.rank.global_rank, self._start.job.job_id), position)

    def flush(self, outcome: str, deadline: float) -> list[str]:
        """Deliver the rest, and return the destinations that did not get it by `deadline`."""
        if self._sink and self.target and not self.target.owns_runs and outcome == "killed":
            self._sink.takes_over = self._start.rank.global_rank == self.target.first_rank
        for courier in self._couriers:
            courier.end(outcome)
        return [courier.name for courier in self._couriers if not courier.wait(deadline)]

    def finish_job(self, files: StreamFiles, deadline: float) -> None:
        """Do the trainer's share of the finishing, where no trainer will."""
        from itwin_profile.delivery.finishing import finish_rank

        assert self.target is not None
        arguments = (files.folder.parent, self._start.rank.global_rank, self.target.tracking_uri, self._notify)
        thread = threading.Thread(target=finish_rank, args=arguments, daemon=True)
        thread.start()
        thread.join(max(deadline - time.monotonic(), 0))

    def _add(self, name: str, receiver: Receiver, position: Position) -> None:
        feed = Feed.of_writer(self._writer, self._start)
        sink = EntrySink(feed, receiver, position, lambda reached: self._send(Delivered(name, reached)))
        period_s = min(self._start.settings.logged_interval_s, 1.0)
        self._couriers.append(Courier(name, sink, period_s, self._notify))


class _Relay:
    """Sends entries back, for a logger that must stay in the trainer."""

    def __init__(self, name: str, send: Callable[[object], None]) -> None:
        self._name, self._send = name, send

    def receive(self, entry: Entry) -> None:
        self._send(Relayed(self._name, entry))

    def close(self, outcome: str) -> None:
        pass


def _unpickle_logger(pickled: bytes) -> Any:
    logger = pickle.loads(pickled)
    logger.is_initialized, logger.in_sampler = False, True
    return logger
