"""Finalizes a job in MLflow: the rest of its samples, then its totals, and last its recording and report.

The finalizer process does it for its own ranks, and `sync` for all. It can be cut off anywhere, and repeated.
"""

import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TypeGuard

from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.summary import summarize_calls
from itwin_profile.common.arithmetic import grouped
from itwin_profile.common.log import Warn, log, log_error, suppress_and_log
from itwin_profile.common.machine import machine_lock
from itwin_profile.common.redaction import redact, without_credentials
from itwin_profile.common.retry import FailurePolicy, RefusedError
from itwin_profile.delivery import artifacts
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.exporters import TRACKER, ArtifactExporter, MLflowExporter
from itwin_profile.delivery.job_totals import (
    are_all_among,
    copy_trainers_log,
    has_report,
    link_report,
    read_shares,
    write_share,
    write_total_of_shares,
    write_totals,
)
from itwin_profile.delivery.neighbours import streams_to_consult
from itwin_profile.delivery.script_run_totals import deliver_own_spans, deliver_shared_spans
from itwin_profile.delivery.series import SeriesOffset, offset_after
from itwin_profile.identity.facts import Facts
from itwin_profile.identity.job import Job
from itwin_profile.identity.runs import destination, is_alone, run_spans, sole_run_id
from itwin_profile.loggers.entries import Artifact
from itwin_profile.loggers.mlflow.addresses import REPORT_NAME
from itwin_profile.loggers.mlflow.client import MissingError, connect
from itwin_profile.loggers.mlflow.runs import RANK_TAG, RunNotThereYetError, RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.loggers.mlflow.writer import RunWriter
from itwin_profile.recording.events import Start
from itwin_profile.recording.reader import DEAD_AFTER_SILENCE_S, Recording, Stream, distinct, read_streams
from itwin_profile.timeline.calls import Call, load_call, load_calls

_ATTEMPTS = 6  # of each request. A longer outage is not waited out: `sync` can do all of this later.
_JOB_RUN_WAIT_S = 20.0
# A total reads every rank's recording. In a larger job only rank 0 and the last ranks write one.
_MAX_RANKS_THAT_ALL_TOTAL = 16


class JobFinalizer:
    """Finalizes the streams in the folders of some `ranks` of a job, or with None all that `folder` has.

    `tracking_uri` takes the place of the recorded tracker. `experiment_name` is for a job that names none.
    Without `writes_totals`, the job's totals and report are left to the command above.
    """

    def __init__(
        self,
        folder: Path,
        ranks: Collection[int] | None,
        tracking_uri: str,
        warn: Warn,
        experiment_name: str | None = None,
        dead_after_silence_s: float = DEAD_AFTER_SILENCE_S,
        writes_totals: bool = True,
    ) -> None:
        self._folder, self._is_sync, self._writes_totals = folder, ranks is None, writes_totals
        self._silence_s, self._policy = dead_after_silence_s, FailurePolicy(TRACKER, warn)
        self.tracking_uri, self._client = tracking_uri, connect(tracking_uri, _ATTEMPTS)

        known = streams_to_consult(folder, ranks)
        calls = [stream for stream in known if stream.start.kind == "measurement"]
        self._job = Job({call.identity: Facts.of(call, is_live=self._is_live(call)) for call in calls})
        self._streams = [stream for stream in known if ranks is None or stream.global_rank in ranks]
        by_number = grouped(self._streams, self._job.rank_of)
        self._by_rank = {number: by_number[number] for number in sorted(filter(_is_number, by_number))}

        # Ranks that had no tracker of their own join the job run of those that had.
        recorded = recorded_target(known) or MLflowTarget(tracking_uri)
        self._fallback = replace(recorded, run_id=None, owns_runs=True, has_own_span=False)
        if experiment_name:
            self._fallback = replace(self._fallback, experiment_name=experiment_name, experiment_id=None)
        self._runs: dict[int, RunTree] = {}
        self._view: tuple[Summary, list[Call]] | None = None  # what the job run's totals are from
        self._outdated: set[Stream] = set()  # cut off here, though MLflow has them to their end
        self.exported_entries = 0
        self.missing_ranks: list[int] = []

    @property
    def runs(self) -> RunTree:
        return next(iter(self._runs.values()))

    @property
    def summary(self) -> Summary | None:
        """What the job run's totals are from, if this finalizer wrote them."""
        return self._view[0] if self._view else None

    def deliver_totals(self, on_rank: Callable[[], None] = lambda: None) -> None:
        """The samples, the runs' status and the job's totals, none of which needs the artifact store."""
        for rank, streams in self._by_rank.items():
            try:
                with machine_lock(f"{self._client.tracking_uri} {streams[0].start.job.job_id} {rank}"):
                    self._runs[rank] = self._deliver_rank(rank, streams)
            except RefusedError as error:
                if rank == max(self._by_rank) and not self._runs:
                    raise
                self._policy.skip(f"rank {rank}", error)
            on_rank()
        if not (self._is_measured and self._writes_totals) or not (self._is_small or 0 in self._runs):
            return
        if self._outdated:
            return
        if any(stream.start.kind == "log" for stream in self._by_rank.get(0, ())) and not self.runs.is_alone:
            worker = self._client.get_run(self._runs[0].worker.run_id) if 0 in self._runs else self.runs.job
            copy_trainers_log(self._job_writer(), worker, self._start.settings.metric_prefix or "")
        local, shares = read_streams(self._folder), read_shares(self.runs.workers())
        if are_all_among(shares, local):
            self._write_totals(local)
        else:
            write_total_of_shares(self._job_writer(), shares, self._start)
        if 0 in self._runs and "SLURM_JOB_ID" in os.environ:
            self._deliver_failed_ranks(local)

    def deliver_artifacts(self) -> bool:
        """The logged files, the recording, the totals again if other disks have a part, and the report.

        Returns whether all of them arrived.
        """
        skipped = len(self._policy.skipped)
        for rank, runs in self._runs.items():
            for stream in (stream for stream in self._by_rank[rank] if stream.start.kind == "log"):
                exporter = ArtifactExporter(RecordingCursor.of_stream(stream), lambda: runs, self._policy)  # noqa: B023
                self._try("the logged files", partial(exporter.export, not stream.is_live))
        if self._is_measured:
            with tempfile.TemporaryDirectory(prefix="itwin-profile-") as folder:
                self._try("the recording", partial(self._share_recordings, Path(folder)))
                self._try("the report", partial(self._attach_report, Path(folder)))
        return len(self._policy.skipped) == skipped

    @property
    def _is_measured(self) -> bool:
        return any(stream.start.kind == "measurement" for own in self._by_rank.values() for stream in own)

    @property
    def _start(self) -> Start:
        """That of the newest stream."""
        return max((own[-1].start for own in self._by_rank.values()), key=lambda start: start.unix_time)

    @property
    def _is_small(self) -> bool:
        return self._is_sync or self._start.rank.world_size <= _MAX_RANKS_THAT_ALL_TOTAL

    def _try(self, what: str, action: Callable[[], None]) -> None:
        """The client has tried again already, so whatever still fails is skipped."""
        try:
            action()
        except Exception as error:  # An artifact store raises the errors of its own library.
            log_error(f"cannot deliver {what}", error)
            self._policy.skip(what, error)

    def _deliver_failed_ranks(self, local: list[Stream]) -> None:
        """Slurm kills a failed rank's sampler, perhaps while that still waits for rank 0 to make the job run."""
        failed = {stream.global_rank for stream in local if stream.outcome == "raised"}
        if not (failed := failed - {stream.global_rank for stream in self._streams}):
            return
        with_run = {run.tags.get(RANK_TAG) for run in self.runs.workers()}
        if ranks := sorted(rank for rank in failed if str(rank) not in with_run)[:_MAX_RANKS_THAT_ALL_TOTAL]:
            theirs = JobFinalizer(self._folder, ranks, self.tracking_uri, self._policy.warn, writes_totals=False)
            self._try("the failed ranks", theirs.deliver_totals)
            self._streams += theirs._streams  # Their recordings are uploaded with ours.

    def _is_live(self, stream: Stream) -> bool:
        return stream.is_live_despite(self._silence_s)

    def _deliver_rank(self, number: int, streams: list[Stream]) -> RunTree:
        opened: dict[str, tuple[RunTree, bool]] = {}
        offset, calls, last_owner = SeriesOffset(), [], None
        to_check = []
        for stream in streams:
            target = self._target_of(stream)
            if repr(target) not in opened:
                opened[repr(target)] = self._open_runs(target, stream, number)
            runs, is_owner = opened[repr(target)]
            to_check += self._export(stream, runs, offset)
            offset = offset_after([stream], offset)
            if is_owner:
                last_owner = (runs, stream)
            if stream.start.kind == "measurement":
                calls.append(replace(load_call(stream), rank=number))
                self._deliver_spans(calls[-1], target)

        self._resend_missing(to_check)
        if self._outdated.intersection(streams):
            return runs
        if last_owner and not self._is_live(last_owner[1]):
            last_owner[0].end(self._outcome_of(last_owner[1]), last_owner[1].ended_at)
        if calls:
            write_share(RunWriter(runs.client, runs.worker, self._policy), calls)
        return runs

    def _outcome_of(self, stream: Stream) -> str:
        return (self._job.outcome_of(stream) if stream.start.kind == "measurement" else stream.outcome) or "killed"

    def _target_of(self, stream: Stream) -> MLflowTarget:
        if stream.start.kind != "measurement":
            return recorded_target([stream]) or self._fallback
        return destination(self._job, self._job.facts_of(stream)) or self._fallback

    def _export(self, stream: Stream, runs: RunTree, offset: SeriesOffset) -> list[MLflowExporter]:
        """Returns its exporter if the run may lack points. What a live stream has gained since is not missing."""
        exporter = MLflowExporter(RecordingCursor.of_stream(stream), lambda: runs, lambda: offset, self._policy)
        has_ended = not self._is_live(stream)
        exporter.export(has_ended)
        self.exported_entries += exporter.exported_entries
        if exporter.progress.is_whole and stream.outcome is None:
            self._outdated.add(stream)
            return []
        return [exporter] if has_ended and (self._is_sync or exporter.progress.has_refusals) else []

    def _resend_missing(self, exporters: list[MLflowExporter]) -> None:
        """After all of a rank's streams are sent, so that each history is asked for once."""
        history_ms = cache(self._client.timestamps_ms)
        policy = self._policy if self._is_sync else FailurePolicy(TRACKER, log.debug)
        for exporter in exporters:
            with suppress_and_log("cannot check the run's points"):  # Not every tracker gives a metric's history.
                self.exported_entries += exporter.resend_missing(policy, history_ms)

    def _deliver_spans(self, call: Call, target: MLflowTarget) -> None:
        process = self._job.facts_of(call.stream)
        if is_alone(self._job, process):
            # While its command goes on, a script's only run may turn out to be one trial of many.
            job_run_id = target.named_run_id if self._writes_totals else None
            spans = [span for span in run_spans(process) if span.run_id != target.given_run_id]
            deliver_own_spans(call, spans, job_run_id, self._client, self._policy)

    def _open_runs(self, target: MLflowTarget, stream: Stream, number: int) -> tuple[RunTree, bool]:
        """The stream's runs, and whether it is the one to end them."""
        if without_credentials(redact(target.tracking_uri)) != without_credentials(redact(self._client.tracking_uri)):
            target = replace(target, experiment_id=None)
        takes_over = self._is_sync or stream.global_rank == target.first_rank
        deadline = time.monotonic() + _JOB_RUN_WAIT_S
        while True:
            try:
                return RunTree(self._client, target, stream.start, takes_over, number), target.owns_runs
            except MissingError:  # Another tracker lacks the runs that the job was given, and gets runs of its own.
                if not (target.run_id or target.parent_run_id):
                    raise
                target = replace(target, run_id=None, parent_run_id=None, owns_runs=True, has_own_span=False)
            except RunNotThereYetError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def _job_writer(self) -> RunWriter:
        return RunWriter(self._client, self.runs.job, self._policy)

    def _write_totals(self, streams: list[Stream]) -> None:
        calls = load_calls(recording := Recording(self._folder, streams))
        summary, job = summarize_calls(recording.job_id, calls), Job.of(streams)
        with machine_lock(self.runs.job.run_id):
            self._view = (summary, calls) if write_totals(self._job_writer(), summary, calls) else None
        self.missing_ranks = summary.missing_ranks
        # The ranks end the job run as they go, but only a command, or a rank that failed, has the last word.
        is_current = self._view is not None or not self._outdated
        if is_current and job.outcome and (job.commands or (job.outcome == "raised" and summary.world_size > 1)):
            self.runs.end_job(job.outcome, max(call.end for call in calls))
        if summary.missing_ranks or summary.running:
            return

        sole_id = sole_run_id(job) if self._fallback.is_default else None
        deliver_shared_spans(calls, sole_id or self.runs.job.run_id, self._client, self._policy)
        if sole_id and sole_id != self.runs.job.run_id:  # The ranks had ended before the script opened it.
            self._try("the totals of the script's run", partial(self._write_totals_to, sole_id, summary, calls))

    def _write_totals_to(self, run_id: str, summary: Summary, calls: list[Call]) -> None:
        write_totals(RunWriter(self._client, self._client.get_run(run_id), self._policy), summary, calls)

    def _share_recordings(self, into: Path) -> None:
        """Each rank uploads before it looks, so the last sees everything."""
        client, job = self._client, self.runs.job
        for streams in grouped(self._streams, lambda stream: stream.global_rank).values():
            artifacts.upload(client, job, streams)
        if not self._writes_totals:
            return
        if (
            self._is_small
            or 0 in self._runs
            or len(artifacts.uploaded_ranks(client, job)) >= self._start.rank.world_size
        ):
            for _ in range(2):  # A second time if a rank with a fuller view wrote meanwhile, under our tags.
                if (others := artifacts.download(client, job, into, self._folder)) or self._view is None:
                    self._write_totals(distinct([*read_streams(self._folder), *others]))
                if self._view is not None:
                    return

    def _attach_report(self, folder: Path) -> None:
        if not self._view or self._view[0].missing_ranks or not (find_spec("plotly") and find_spec("jinja2")):
            return
        if not has_report(self._client, self.runs.job, self._view[1]):
            from itwin_profile.views.report import write_report

            skipped = len(self._policy.skipped)
            self._job_writer().upload(Artifact(str(write_report(*self._view, folder / REPORT_NAME))))
            if len(self._policy.skipped) == skipped:
                link_report(self._job_writer(), *self._view)


def recorded_target(streams: Iterable[Stream], own_uri: str | None = None) -> MLflowTarget | None:
    """Where the newest of `streams` that has a place in MLflow is to go."""
    streams = list(streams)
    job = Job.of(streams)
    for stream in reversed(streams):
        if (event := stream.last("tracker")) is None or job.rank_of(stream) is None:
            continue
        if stream.start.kind != "measurement":
            return MLflowTarget.from_json(event, own_uri)
        return destination(job, job.facts_of(stream), own_uri)
    return None


def _is_number(rank: int | None) -> TypeGuard[int]:
    return rank is not None
