"""Gives each MLflow run that the script opens in turn, such as a fold or a trial, the figures of its own span.

A run's latest points say how far it has been delivered, so all of this can be repeated.
"""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from itwin_profile.common.retry import FailurePolicy
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.loggers.entries import Entry, Metrics, Tags, with_prefix
from itwin_profile.loggers.mlflow.client import Client, connect
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.loggers.mlflow.writer import RunWriter
from itwin_profile.recording.events import Start
from itwin_profile.recording.metrics import ENERGY_KEY, is_cumulative
from itwin_profile.recording.profile import Usage
from itwin_profile.recording.spans import RunSpan, RunSpans

_HELD_BACK_S = 4.0  # The news that a run has opened may follow its first samples by this much.
_DONE_KEY = "job_gpu_hours"


class SpanTotals(NamedTuple):
    """One run's figures, over all its spans and GPUs."""

    usage: Usage = Usage()
    seconds: float = 0.0
    gpu_s: float = 0.0

    def plus(self, usages: list[Usage], seconds: float) -> "SpanTotals":
        usage = self.usage
        for each in usages:
            usage = usage.plus(each)
        return SpanTotals(usage, self.seconds + seconds, self.gpu_s + seconds * len(usages))

    def to_point(self, ended_ms: int) -> Metrics:
        """Under the keys of a job run, so that MLflow's table sorts trials and jobs alike."""
        usage, values = self.usage, {_DONE_KEY: self.gpu_s / 3600}
        if usage.energy_covered_s > 0 and self.gpu_s:
            coverage = min(usage.energy_covered_s / self.gpu_s, 1.0)
            values.update(job_gpu_energy_J=usage.energy_J, job_gpu_energy_coverage=coverage)
            values.update(job_mean_gpu_power_W=usage.energy_J / (coverage * self.seconds))
        if usage.busy_covered_s > 0:
            values.update(job_mean_gpu_utilization_percent=100 * usage.busy_s / usage.busy_covered_s)
        return Metrics(values, math.ceil(self.seconds), ended_ms)


class SpanWriter:
    """Writes to the script's runs whatever they do not have yet."""

    def __init__(self, start: Start, client: Client, policy: FailurePolicy) -> None:
        self._start, self._client, self._policy = start, client, policy

    def write(self, span: RunSpan, points: list[Metrics], totals: Metrics | None, is_killed: bool = False) -> None:
        self._policy.attempt(f"the run {span.run_id}", partial(self._write, span, points, totals, is_killed))

    def _write(self, span: RunSpan, points: list[Metrics], totals: Metrics | None, is_killed: bool) -> None:
        own_uri = self._client.tracking_uri
        uri = MLflowTarget.from_json({"tracking_uri": span.opened["tracking_uri"]}, own_uri).tracking_uri
        client = self._client if uri == own_uri else connect(uri)
        run, prefix = client.get_run(span.run_id), self._start.settings.metric_prefix or ""
        if (done := run.latest.get(prefix + _DONE_KEY)) and done.timestamp_ms >= (totals or points[-1]).timestamp_ms:
            return
        last = {key.removeprefix(prefix): (each.step, each.timestamp_ms) for key, each in run.latest.items()}
        entries: list[Entry] = []
        for point in points:
            known = [last[key] for key in point.values if key in last]
            if (totals and point is points[-1]) or all(ms < point.timestamp_ms for _, ms in known):
                entries.append(point := point._replace(step=max([point.step, *(step + 1 for step, _ in known)])))
                last.update(dict.fromkeys(point.values, (point.step, point.timestamp_ms)))
        entries += [totals._replace(axis="time")] if totals else []
        entries += [Tags({"gpu_shared": "another run was open at the same time"})] * span.is_concurrent
        RunWriter(client, run, self._policy).write([with_prefix(each, prefix) for each in entries])
        if is_killed and run.status == "RUNNING":
            client.set_status(run.run_id, "KILLED", (totals or points[-1]).timestamp_ms)


class SpanExporter:
    """Follows a single process's stream, and sends each point to the runs that were open throughout its interval."""

    def __init__(self, cursor: RecordingCursor, target: MLflowTarget, policy: FailurePolicy, client: Client) -> None:
        self._start = start = cursor.start
        self._cursor = cursor.again(replace(start, settings=replace(start.settings, warmup_time=0)))
        self._writer, self._spans = SpanWriter(start, client, policy), RunSpans(target.named_run_id)
        self._points: deque[Metrics] = deque()  # those that a span may still need
        self._energy_at_start_J: dict[int, float] = {}  # by the span's position
        self._sent_until_s: dict[int, float] = {}
        self._done: set[int] = set()
        self._totals: dict[str, SpanTotals] = {}

    def export(self, has_ended: bool, outcome: str | None = None) -> None:
        self._spans.add(self._cursor.new_run_events())
        if len(self._done) == len(self._spans.spans):
            return
        for batch, _ in self._cursor.batches(has_ended):
            self._points.extend(each for each in batch if isinstance(each, Metrics) and each.axis != "step")
            self._send(has_ended=False)
        self._send(has_ended, outcome)

    def _send(self, has_ended: bool, outcome: str | None = None) -> None:
        newest_s = max((self._elapsed_s(each) for each in self._points if each.axis == "time"), default=0.0)
        until_s = math.inf if has_ended else newest_s - _HELD_BACK_S
        for position, span in enumerate(self._spans.spans):
            if position not in self._done and span.start_s <= until_s:
                self._send_span(position, span, until_s, newest_s, outcome == "killed" and not span.closed)
        while self._points and self._elapsed_s(self._points[0]) < until_s - 2 * self._start.settings.logged_interval_s:
            self._points.popleft()

    def _send_span(self, position: int, span: RunSpan, until_s: float, newest_s: float, is_killed: bool) -> None:
        interval_s, end_s = self._start.settings.logged_interval_s, span.end_s(math.inf)
        earlier = self._totals.get(span.run_id, SpanTotals())
        start_J = self._energy_at_start_J.setdefault(position, self._energy_J(span.start_s))
        sent_s, points = self._sent_until_s.get(position, span.start_s), []
        for point in self._points:
            at_s = self._elapsed_s(point)
            is_whole = point.axis != "time" or at_s - span.start_s >= 0.9 * interval_s
            if is_whole and sent_s < at_s <= min(end_s, until_s):
                values = {key: value for key, value in point.values.items() if not is_cumulative(key)}
                if ENERGY_KEY in point.values:
                    values[ENERGY_KEY] = earlier.usage.energy_J + max(point.values[ENERGY_KEY] - start_J, 0.0)
                step = int(at_s - span.start_s - 0.9 * interval_s) if point.axis == "time" else 0
                points.append(point._replace(values=values, step=step))
        if end_s > until_s:
            if points:
                self._writer.write(span, points, None)
            self._sent_until_s[position] = max(until_s, sent_s)
            return
        end_s = span.end_s(max(newest_s, span.start_s))
        seconds, ended_ms = end_s - span.start_s, round(1e3 * (self._start.unix_time + end_s))
        from_curve = [Usage(self._energy_J(end_s) - start_J, seconds)] * (self._energy_J(end_s) > 0)
        usages = from_curve if span.usage is None else list(span.usage.values())
        own, totals = SpanTotals().plus(usages, seconds), earlier.plus(usages, seconds)
        last = {ENERGY_KEY: totals.usage.energy_J} if totals.usage.energy_covered_s else {}
        if position not in self._sent_until_s and not points:  # It was shorter than two intervals.
            means = own.to_point(ended_ms).values
            last.update({key.removeprefix("job_mean_"): means[key] for key in means if key.startswith("job_mean_")})
        points.append(Metrics(last, int(seconds), ended_ms, "time"))
        self._writer.write(span, points, totals.to_point(ended_ms), is_killed)
        self._totals[span.run_id] = totals
        self._done.add(position)

    def _energy_J(self, at_s: float) -> float:
        """The call's energy until then, read off its curve."""
        curve = [(self._elapsed_s(each), each.values[ENERGY_KEY]) for each in self._points if ENERGY_KEY in each.values]
        before_s, before_J = max((each for each in curve if each[0] <= at_s), default=(0.0, 0.0))
        after_s, after_J = min((each for each in curve if each[0] > at_s), default=(math.inf, before_J))
        return before_J + (after_J - before_J) * (at_s - before_s) / (after_s - before_s)

    def _elapsed_s(self, point: Metrics) -> float:
        return point.timestamp_ms / 1e3 - self._start.unix_time
