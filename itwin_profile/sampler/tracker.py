"""The sampler's delivery to MLflow. At each turn it asks `identity` where the samples belong, as the facts are now."""

import time
from collections.abc import Callable
from functools import partial

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.retry import FailurePolicy, NotYetError
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.exporters import MLflowExporter
from itwin_profile.delivery.neighbours import Neighbours
from itwin_profile.delivery.script_runs import SpanExporter, SpanWriter
from itwin_profile.delivery.series import SeriesOffset, offset_after
from itwin_profile.identity.facts import FACT_EVENTS, Facts
from itwin_profile.identity.job import Job
from itwin_profile.identity.runs import RunSpan, destination, is_alone, is_destination_settled, run_spans
from itwin_profile.loggers.mlflow.runs import RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.cuts import RecordedCuts
from itwin_profile.recording.events import CALL, COMMAND, Event
from itwin_profile.recording.reader import Stream
from itwin_profile.timeline.usage import Usage, add_up, between


class TrackerExporter:
    """Sends the whole call to its rank's run, and each of the script's runs its own span.

    `trainers_target` has the credentials that the recording lacks. None stops the delivery.
    """

    def __init__(
        self,
        cursor: RecordingCursor,
        open_runs: Callable[[MLflowTarget, int], RunTree],
        offset_of_call: Callable[[], SeriesOffset],
        has_gpu_work: Callable[[], bool],
        policy: FailurePolicy,
    ) -> None:
        self.trainers_target: MLflowTarget | None = None
        self._cursor, self._open_runs, self._policy = cursor, open_runs, policy
        self._offset_of_call, self._has_gpu_work = offset_of_call, has_gpu_work
        self._events: list[Event] = []
        self._run_edges_s: set[float] = set()
        self._cuts = RecordedCuts()
        self._neighbours = Neighbours(Stream(cursor.files, cursor.start))
        self._destination: tuple[MLflowTarget, int] | None = None  # with the rank's number in the job
        self._exporter: MLflowExporter | None = None
        self._spans: SpanExporter | None = None

    def export(self, has_ended: bool) -> None:
        if (own := self.trainers_target) is None:
            return
        job, process = self._identify(has_ended)
        target = destination(job, process, own.tracking_uri) if own.is_default else own
        if target is None or not self._may_deliver(job, process, target):
            if not (has_ended or self._exporter):
                raise NotYetError("the script may yet open a run, or turn out to be a launcher")
            return

        call = self._exporter_for(target, job, process)
        call.export(has_ended)
        spans = [span for span in run_spans(process) if span.run_id != target.given_run_id]
        if spans and is_alone(job, process) and call.runs is not None:
            writer = SpanWriter(self._cursor.start, call.runs.client, self._policy)
            self._spans = self._spans or SpanExporter(self._cursor, writer, self._usage_of)
            # The rest is left to finalizing, which training does not wait for.
            self._spans.export(spans, has_ended=False, job_run_id=None)

    def shutdown(self, outcome: str) -> None:
        if self._exporter is not None and self._exporter.runs is not None and self.trainers_target is not None:
            self._exporter.shutdown(outcome)

    def _identify(self, has_ended: bool) -> tuple[Job, Facts]:
        for event in self._cursor.new_events(*FACT_EVENTS, "cut"):
            if event["event"] != "cut":
                self._events.append(event)
            if event["event"] == "run":
                self._run_edges_s.add(event["elapsed_s"])
            elif event["event"] == "cut" and event["elapsed_s"] in self._run_edges_s:
                self._cuts.add(event)
        stream = Stream(self._cursor.files, self._cursor.start, self._events)
        process = Facts.of(stream, ended_at=time.time(), is_live=not has_ended)
        return Job({**self._neighbours.facts(), stream.identity: process}), process

    def _may_deliver(self, job: Job, process: Facts, target: MLflowTarget) -> bool:
        if process not in job.numbers or target.reason_to_only_record(self._cursor.start.settings, process.rank):
            return False
        if not target.is_default:
            return True
        is_the_command = process.subject == COMMAND and not (process.is_outside and process.is_live)
        is_surely_a_rank = bool(process.trains or process.run_events or is_the_command or self._has_gpu_work())
        return is_surely_a_rank and is_destination_settled(job, process)

    def _exporter_for(self, target: MLflowTarget, job: Job, process: Facts) -> MLflowExporter:
        """A new destination gets the whole recording, or goes on from where its worker run has come to."""
        number = job.numbers[process]
        if self._exporter is not None and self._destination == (target, number):
            return self._exporter
        if self._destination is not None and self._destination[0].tracking_uri != target.tracking_uri:
            with suppress_and_log("cannot end the runs that the call went to at first"):
                self.shutdown("returned")
        offset = self._offset_of_call
        if process.subject != CALL:
            offset = partial(offset_after, self._earlier_streams(job, process))
        cursor = self._cursor.again(self._cursor.start)
        self._destination = (target, number)
        self._exporter = MLflowExporter(cursor, partial(self._open_runs, target, number), offset, self._policy)
        return self._exporter

    def _earlier_streams(self, job: Job, process: Facts) -> list[Stream]:
        """Those of the same rank."""
        own = (stream for stream in self._neighbours.streams if job.rank_of(stream) == job.numbers[process])
        return [stream for stream in own if stream.start.unix_time < process.started_at]

    def _usage_of(self, span: RunSpan) -> Usage | None:
        """None unless every GPU has an energy between two cuts. The finalizer then asks the timeline."""
        pairs = self._cuts.pairs(span.start_s, span.last_s)
        usages = [between(*cuts, span.last_s - span.start_s) for cuts in pairs.values()]
        is_whole = len(usages) == len(span.process.gpus) and all(usage.energy_covered_s for usage in usages)
        return add_up(usages) if is_whole else None
