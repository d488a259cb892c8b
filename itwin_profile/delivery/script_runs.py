"""Gives each MLflow run that the script opens, such as a fold or a trial, the curves and totals of its own span.

A run's latest points say how far it has been delivered, so all of this can be repeated.
"""

import json
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from itwin_profile.common.retry import FailurePolicy
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.identity.runs import RunSpan
from itwin_profile.loggers.entries import Entry, Metrics, Tags, with_prefix
from itwin_profile.loggers.mlflow.client import Client, Run, connect
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.loggers.mlflow.writer import RunWriter
from itwin_profile.recording.events import Start
from itwin_profile.recording.metrics import ENERGY_KEY, PACE_AXIS, is_cumulative
from itwin_profile.timeline.usage import Usage, add_up

_HELD_BACK_S = 4.0  # The news that a run has opened may follow its first samples by this much.
_WHOLE_INTERVAL = 0.9  # A point belongs to a run that was open for this share of its interval.
_TIMESTAMP_S = 0.001  # MLflow's times are no finer.
_DONE_KEY = "job_gpu_hours"
_EARLIER_ENERGY_TAG = "itwin_profile.earlier_energy"


def span_totals_point(usage: Usage, seconds: float, ended_ms: int) -> Metrics:
    """Under the keys of a job run, so that MLflow's table sorts trials and jobs alike."""
    values = {_DONE_KEY: usage.gpu_s / 3600}
    if usage.energy_covered_s > 0:
        values["job_gpu_energy_J"] = usage.energy_J
        values["job_gpu_energy_coverage"] = usage.energy_coverage
        values["job_mean_gpu_power_W"] = usage.energy_J / (usage.energy_coverage * seconds)
    if usage.busy_percent is not None:
        values["job_mean_gpu_utilization_percent"] = usage.busy_percent
    return Metrics(values, math.ceil(seconds), ended_ms, "time")


class SpanWriter:
    """Writes to the script's runs whatever they do not have yet."""

    def __init__(self, start: Start, client: Client, policy: FailurePolicy) -> None:
        self._start, self._client, self._policy = start, client, policy
        self._prefix = start.settings.metric_prefix or ""

    def write(self, span: RunSpan, points: list[Metrics], totals: Metrics | None = None) -> None:
        self._policy.attempt(f"the run {span.run_id}", partial(self._write, span, points, totals))

    def _write(self, span: RunSpan, points: list[Metrics], totals: Metrics | None) -> None:
        own_uri = self._client.tracking_uri
        uri = MLflowTarget.from_json({"tracking_uri": span.opened["tracking_uri"]}, own_uri).tracking_uri
        client = self._client if uri == own_uri else connect(uri)
        run, until_ms = client.get_run(span.run_id), (totals or points[-1]).timestamp_ms
        if (done := run.latest.get(self._prefix + _DONE_KEY)) and done.timestamp_ms >= until_ms:
            return

        earlier_J = self._earlier_energy_J(run)
        entries: list[Entry] = [_with_energy_added(point, earlier_J) for point in self._new_points(run, points)]
        if earlier_J:
            entries.append(Tags({_EARLIER_ENERGY_TAG: json.dumps([self._start.unix_time, earlier_J])}))
        if totals:
            entries.append(totals)
        if span.is_concurrent:
            entries.append(Tags({"gpu_shared": "another run was open at the same time"}))
        RunWriter(client, run, self._policy).write([with_prefix(entry, self._prefix) for entry in entries])
        # A script that is killed cannot end its own run.
        if span.end_s is None and span.process.outcome == "killed" and run.status == "RUNNING":
            client.set_status(run.run_id, "KILLED", until_ms)

    def _new_points(self, run: Run, points: list[Metrics]) -> list[Metrics]:
        """Each key goes on from the run's last step."""
        last = {key.removeprefix(self._prefix): (point.step, point.timestamp_ms) for key, point in run.latest.items()}
        news = []
        for point in points:
            known = [last[key] for key in point.values if key in last]
            if all(timestamp_ms < point.timestamp_ms for _, timestamp_ms in known):
                news.append(point._replace(step=max([point.step, *(step + 1 for step, _ in known)])))
                last.update(dict.fromkeys(point.values, (news[-1].step, point.timestamp_ms)))
        return news

    def _earlier_energy_J(self, run: Run) -> float:
        """Where an earlier process left the run's curve, as after a requeue. A tag keeps it for the later batches."""
        latest = run.latest.get(self._prefix + ENERGY_KEY)
        if latest and latest.timestamp_ms < 1e3 * self._start.unix_time:
            return float(latest.value)
        started_at, earlier_J = json.loads(run.tags.get(_EARLIER_ENERGY_TAG, "[0, 0]"))
        return float(earlier_J) if started_at == self._start.unix_time else 0.0


def _with_energy_added(point: Metrics, energy_J: float) -> Metrics:
    if ENERGY_KEY not in point.values:
        return point
    return point._replace(values={**point.values, ENERGY_KEY: point.values[ENERGY_KEY] + energy_J})


@dataclass
class _SpanProgress:
    """How far one span has been sent."""

    start_J: float  # the call's energy as it opened
    sent_until_s: float
    has_points: bool = False
    is_done: bool = False


class SpanExporter:
    """Follows the stream of a rank that trains alone, and sends each point to the runs that were open throughout it.

    `usage_of` gives a span's usage, or None to leave its totals to the finalizer.
    """

    def __init__(
        self, cursor: RecordingCursor, writer: SpanWriter, usage_of: Callable[[RunSpan], Usage | None]
    ) -> None:
        self._start = start = cursor.start
        self._cursor = cursor.again(replace(start, settings=replace(start.settings, warmup_time=0)))
        self._writer, self._usage_of = writer, usage_of
        self._points: deque[Metrics] = deque()  # those that a span may still need
        self._progress: list[_SpanProgress] = []  # in the order of the spans
        self._closed: dict[str, list[tuple[Usage, float]]] = {}  # each run's earlier spans, with their lengths

    def export(self, spans: Sequence[RunSpan], has_ended: bool, job_run_id: str | None) -> None:
        """The job run gets no totals of a span, since it gets the job's."""
        if len(spans) == len(self._progress) and all(progress.is_done for progress in self._progress):
            return
        for batch, _ in self._cursor.batches(has_ended):
            self._points.extend(entry for entry in batch if isinstance(entry, Metrics) and entry.axis != "step")
            self._send(spans, self._newest_s() - _HELD_BACK_S, job_run_id)
        self._send(spans, math.inf if has_ended else self._newest_s() - _HELD_BACK_S, job_run_id)

    def _send(self, spans: Sequence[RunSpan], until_s: float, job_run_id: str | None) -> None:
        for span in spans[len(self._progress) :]:
            if span.start_s <= until_s:
                self._progress.append(_SpanProgress(self._energy_J(span.start_s), span.start_s))
        for span, progress in zip(spans, self._progress, strict=False):
            if not progress.is_done:
                self._send_span(span, progress, until_s, has_totals=span.run_id != job_run_id)
        kept_from_s = until_s - 2 * self._start.settings.logged_interval_s
        while self._points and self._elapsed_s(self._points[0]) < kept_from_s:
            self._points.popleft()

    def _send_span(self, span: RunSpan, progress: _SpanProgress, until_s: float, has_totals: bool) -> None:
        end_s = math.inf if span.end_s is None else span.end_s
        closed = self._closed.setdefault(span.run_id, [])
        offset_J = add_up(usage for usage, _ in closed).energy_J
        points = self._points_of(span, progress, min(end_s, until_s), offset_J)
        usage = self._usage_of(span) if end_s <= until_s else None
        if usage is not None:
            seconds = span.last_s - span.start_s
            self._close(span, points, [*closed, (usage, seconds)], progress.has_points or bool(points), has_totals)
            closed.append((usage, seconds))
        elif points:
            self._writer.write(span, points)
        progress.sent_until_s = max(until_s, progress.sent_until_s)
        progress.has_points |= bool(points)
        progress.is_done = end_s <= until_s

    def _points_of(self, span: RunSpan, progress: _SpanProgress, until_s: float, offset_J: float) -> list[Metrics]:
        first_s = span.start_s + _WHOLE_INTERVAL * self._start.settings.logged_interval_s
        points = []
        for point in self._points:
            is_sample = point.axis == "time"
            at_s = self._elapsed_s(point) - (0.0 if is_sample else _TIMESTAMP_S)  # An epoch may end as its run does.
            if not progress.sent_until_s < at_s <= until_s or (is_sample and at_s < first_s):
                continue
            values = {key: value for key, value in point.values.items() if not is_cumulative(key)}
            if ENERGY_KEY in point.values:
                values[ENERGY_KEY] = offset_J + max(point.values[ENERGY_KEY] - progress.start_J, 0.0)
            step = int(at_s - first_s) if is_sample or point.axis == PACE_AXIS else 0
            points.append(point._replace(values=values, step=max(step, 0)))
        return points

    def _close(
        self, span: RunSpan, points: list[Metrics], spans: list[tuple[Usage, float]], has_points: bool, has_totals: bool
    ) -> None:
        """The energy curve ends with the exact figure. A span too short for any point gets its means as one."""
        (usage, seconds), ended_ms = spans[-1], round(1e3 * (self._start.unix_time + span.last_s))
        whole = add_up(usage for usage, _ in spans)
        last = {ENERGY_KEY: whole.energy_J} if whole.energy_covered_s else {}
        if not has_points:
            means = span_totals_point(usage, seconds, ended_ms).values
            last.update({key.removeprefix("job_mean_"): means[key] for key in means if key.startswith("job_mean_")})
        points = [point for point in points if point.axis != "time" or point.timestamp_ms < ended_ms]
        totals = span_totals_point(whole, sum(seconds for _, seconds in spans), ended_ms) if has_totals else None
        self._writer.write(span, [*points, Metrics(last, int(seconds), ended_ms, "time")], totals)

    def _energy_J(self, at_s: float) -> float:
        """The call's energy until then, read off its curve."""
        curve = [
            (self._elapsed_s(point), point.values[ENERGY_KEY]) for point in self._points if ENERGY_KEY in point.values
        ]
        before_s, before_J = max((knot for knot in curve if knot[0] <= at_s), default=(0.0, 0.0))
        after_s, after_J = min((knot for knot in curve if knot[0] > at_s), default=(math.inf, before_J))
        return before_J + (after_J - before_J) * (at_s - before_s) / (after_s - before_s)

    def _newest_s(self) -> float:
        return max((self._elapsed_s(point) for point in self._points if point.axis == "time"), default=0.0)

    def _elapsed_s(self, point: Metrics) -> float:
        return point.timestamp_ms / 1e3 - self._start.unix_time
