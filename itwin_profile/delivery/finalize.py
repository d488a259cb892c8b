"""Finalizes a job in MLflow: the rest of its samples, then its totals, and last its recording and report.

The finalizer process does it for one rank, and `sync` for all. It can be cut off anywhere, and repeated.
"""

import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from operator import add
from pathlib import Path

from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.summary import load_calls, summarize_calls
from itwin_profile.analysis.traces import Call, grouped
from itwin_profile.common.log import Warn, log_error
from itwin_profile.common.machine import machine_lock
from itwin_profile.common.redaction import redact, without_credentials
from itwin_profile.common.retry import FailurePolicy, RefusedError
from itwin_profile.delivery import artifacts
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.exporters import TRACKER, ArtifactExporter, MLflowExporter
from itwin_profile.delivery.job_totals import (
    are_all_among,
    link_report,
    read_shares,
    write_share,
    write_total_of_shares,
    write_totals,
)
from itwin_profile.delivery.script_run_totals import write_run_totals
from itwin_profile.delivery.script_runs import SpanExporter, SpanWriter
from itwin_profile.delivery.series import SeriesOffset, series_length
from itwin_profile.loggers.entries import Artifact
from itwin_profile.loggers.mlflow.addresses import REPORT_NAME
from itwin_profile.loggers.mlflow.client import MissingError, connect
from itwin_profile.loggers.mlflow.runs import RunNotThereYetError, RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.loggers.mlflow.writer import RunWriter
from itwin_profile.recording.events import Start
from itwin_profile.recording.reader import DEAD_AFTER_SILENCE_S, Recording, Stream, distinct, read_streams

_ATTEMPTS = 6  # of each request. A longer outage is not waited out: `sync` can do all of this later.
_JOB_RUN_WAIT_S = 20.0
# A total reads every rank's recording. In a larger job only rank 0 and the last ranks write one.
_MAX_RANKS_THAT_ALL_TOTAL = 16


class JobFinalizer:
    """Finalizes one rank of the job in `folder`, or with no `rank` all that the folder has.

    `tracking_uri` takes the place of the recorded tracker. `experiment_name` is for a job that names none.
    """

    def __init__(
        self,
        folder: Path,
        rank: int | None,
        tracking_uri: str,
        warn: Warn,
        experiment_name: str | None = None,
        dead_after_silence_s: float = DEAD_AFTER_SILENCE_S,
    ) -> None:
        self._silence_s = dead_after_silence_s
        self._folder, self._rank, self._policy = folder, rank, FailurePolicy(TRACKER, warn)
        self._client = connect(tracking_uri, _ATTEMPTS)
        self._by_rank = dict(sorted(grouped(read_streams(folder, rank), lambda stream: stream.global_rank).items()))
        known = recorded_target([each for own in self._by_rank.values() for each in own]) or MLflowTarget(tracking_uri)
        # Ranks that had no tracker of their own join the job run of those that had.
        self._fallback = replace(known, run_id=None, owns_runs=True)
        if experiment_name:
            self._fallback = replace(self._fallback, experiment_name=experiment_name, experiment_id=None)
        self._runs: dict[int, RunTree] = {}
        self._view: tuple[Summary, list[Call]] | None = None  # what the job run's totals are from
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
                    self._runs[rank] = self._deliver_rank(streams)
            except RefusedError as error:
                if rank == max(self._by_rank) and not self._runs:
                    raise
                self._policy.skip(f"rank {rank}", error)
            on_rank()
        if not self._is_measured or not (self._is_small or 0 in self._runs):
            return
        local, shares = read_streams(self._folder), read_shares(self.runs.workers())
        if are_all_among(shares, local):
            self._write_totals(local)
        else:
            write_total_of_shares(self._job_writer(), shares, self._start)

    def deliver_artifacts(self) -> bool:
        """The logged files, the recording, the totals again if other disks have a part, and the report.

        Returns whether all of them arrived.
        """
        skipped = len(self._policy.skipped)
        for rank, runs in self._runs.items():
            for stream in (each for each in self._by_rank[rank] if each.start.kind == "log"):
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
        return self._rank is None or self._start.rank.world_size <= _MAX_RANKS_THAT_ALL_TOTAL

    def _try(self, what: str, action: Callable[[], None]) -> None:
        """The client has tried again already, so whatever still fails is skipped."""
        try:
            action()
        except Exception as error:  # An artifact store raises the errors of its own library.
            log_error(f"cannot deliver {what}", error)
            self._policy.skip(what, error)

    def _deliver_rank(self, streams: list[Stream]) -> RunTree:
        offset, opened, last_owner = SeriesOffset(), {}, None
        for stream in streams:
            target = recorded_target([stream]) or self._fallback
            if (key := repr(target)) not in opened:
                opened[key] = self._open_runs(target, stream)
            runs, is_owner = opened[key]
            exporter = MLflowExporter(RecordingCursor.of_stream(stream), lambda: runs, lambda: offset, self._policy)  # noqa: B023
            exporter.export(has_ended := not stream.is_live_despite(self._silence_s))
            if stream.start.rank.world_size == 1 and stream.last("run"):
                spans = SpanExporter(RecordingCursor.of_stream(stream), target, self._policy, self._client)
                spans.export(has_ended, stream.outcome or "killed")
            self.exported_entries += exporter.exported_entries
            offset = offset.combine(series_length(stream), add)
            last_owner = (runs, stream) if is_owner else last_owner
        if last_owner and not last_owner[1].is_live_despite(self._silence_s):
            last_owner[0].end(last_owner[1].outcome or "killed", last_owner[1].ended_at)
        if command := streams[-1].last("command"):
            runs.end_job(command["outcome"], streams[-1].ended_at)
        if calls := load_calls(Recording(self._folder, streams)):
            write_share(RunWriter(runs.client, runs.worker, self._policy), calls)
        return runs

    def _open_runs(self, target: MLflowTarget, stream: Stream) -> tuple[RunTree, bool]:
        """The stream's runs, and whether it is the one to end them."""
        if without_credentials(redact(target.tracking_uri)) != without_credentials(redact(self._client.tracking_uri)):
            target = replace(target, experiment_id=None)
        takes_over = self._rank is None or stream.global_rank == target.first_rank
        deadline = time.monotonic() + _JOB_RUN_WAIT_S
        while True:
            try:
                return RunTree(self._client, target, stream.start, takes_over), target.owns_runs
            except MissingError:  # Another tracker lacks the runs that the job was given, and gets runs of its own.
                if not (target.run_id or target.parent_run_id):
                    raise
                target = replace(target, run_id=None, parent_run_id=None, owns_runs=True)
            except RunNotThereYetError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def _job_writer(self) -> RunWriter:
        return RunWriter(self._client, self.runs.job, self._policy)

    def _write_totals(self, streams: list[Stream]) -> None:
        calls = load_calls(recording := Recording(self._folder, streams))
        summary = summarize_calls(recording.job_id, calls)
        with machine_lock(self.runs.job.run_id):
            self._view = (summary, calls) if write_totals(self._job_writer(), summary, calls) else None
        self.missing_ranks = summary.missing_ranks
        if summary.failed and summary.world_size > 1:  # The others were killed for it, and may have said so later.
            self.runs.end_job("raised", max(call.stream.ended_at for call in calls))
        if not summary.missing_ranks and not summary.running:
            write_run_totals(lambda start: SpanWriter(start, self._client, self._policy), calls, self.runs.job.run_id)

    def _share_recordings(self, into: Path) -> None:
        """Each rank uploads before it looks, so the last sees everything."""
        client, job = self._client, self.runs.job
        for rank in self._runs:
            artifacts.upload(client, job, self._by_rank[rank])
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
        if self._view and not self._view[0].missing_ranks and find_spec("plotly") and find_spec("jinja2"):
            from itwin_profile.views.report import write_report

            skipped = len(self._policy.skipped)
            self._job_writer().upload(Artifact(str(write_report(*self._view, folder / REPORT_NAME))))
            if len(self._policy.skipped) == skipped:
                link_report(self._job_writer(), self._view[0])


def recorded_target(streams: Iterable[Stream]) -> MLflowTarget | None:
    """Where the newest of `streams` that names a tracker was to go."""
    events = [event for stream in streams if (event := stream.last("tracker"))]
    return MLflowTarget.from_json(events[-1]) if events else None
