"""The script's own MLflow runs as the finalizer sees them: with the timeline, and with all the job's processes."""

from collections import defaultdict

from itwin_profile.common.arithmetic import weighted_mean
from itwin_profile.common.retry import FailurePolicy
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.job_totals import launch_curves
from itwin_profile.delivery.script_runs import SpanExporter, SpanWriter, span_totals_point
from itwin_profile.identity.job import Job
from itwin_profile.identity.runs import RunSpan, is_alone, run_spans
from itwin_profile.loggers.mlflow.client import Client
from itwin_profile.timeline import gpus
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Span
from itwin_profile.timeline.usage import Usage, add_up

_MAX_SKEW_S = 1.0  # between the times at which two ranks enter the same run


def deliver_own_spans(
    call: Call, spans: list[RunSpan], job_run_id: str | None, client: Client, policy: FailurePolicy
) -> None:
    """For a rank that trains alone: whatever its sampler has not sent."""

    def usage_of(span: RunSpan) -> Usage:
        return gpus.usage([Span(call, span.start_s, span.last_s)])

    if spans:
        writer = SpanWriter(call.stream.start, client, policy)
        exporter = SpanExporter(RecordingCursor.of_stream(call.stream), writer, usage_of)
        exporter.export(spans, not spans[0].process.is_live, job_run_id)


def deliver_shared_spans(calls: list[Call], job_run_id: str, client: Client, policy: FailurePolicy) -> None:
    """Give each run of a rank 0 among others, or of a launcher, the curves and totals of all that ran meanwhile."""
    job = Job.of(call.stream for call in calls)
    earlier: dict[str, list[tuple[Usage, float]]] = defaultdict(list)
    for lead in calls:
        process = job.facts_of(lead.stream)
        spans = [span for span in run_spans(process) if span.run_id != job_run_id]
        if process.rank.global_rank > 0 or is_alone(job, process) or not spans:
            continue
        together = _calls_beside(lead, calls)
        curves, writer = launch_curves(together, warmup_s=0.0), SpanWriter(lead.stream.start, client, policy)
        for span in spans:
            start, end = lead.start + span.start_s, lead.start + span.last_s
            parts = [_same_span(job, span, call) for call in together]
            earlier[span.run_id].append((gpus.usage(parts), _common_length_s(parts, end - start)))
            usages, lengths_s = zip(*earlier[span.run_id], strict=True)
            points = [point._replace(step=0) for point in curves if start < point.timestamp_ms / 1e3 <= end]
            writer.write(span, points, span_totals_point(add_up(usages), sum(lengths_s), round(1e3 * end)))


def _common_length_s(parts: list[Span], lead_s: float) -> float:
    """Ranks enter and leave a run at slightly different times. Over this length, their mean powers add up."""
    alike = [part for part in parts if part.seconds > 0 and abs(part.seconds - lead_s) < _MAX_SKEW_S]
    return weighted_mean((part.seconds, gpus.usage([part]).energy_J / part.seconds) for part in alike) or lead_s


def _calls_beside(lead: Call, calls: list[Call]) -> list[Call]:
    """All that ran at the same time. Of groups that trained side by side, only the lead's own."""
    together = [call for call in calls if call.start < lead.end and lead.start < call.end]
    if lead.rank is None:
        return together
    own_group = range(lead.rank, lead.rank + lead.stream.start.rank.world_size)
    return [call for call in together if call.rank in own_group]


def _same_span(job: Job, span: RunSpan, call: Call) -> Span:
    """Where a call has opened the same run itself, its own span is exact, since it has cuts."""
    shift_s = span.process.started_at - call.start
    for own in run_spans(job.facts_of(call.stream)):
        if own.run_id == span.run_id and abs(own.start_s - span.start_s - shift_s) < _MAX_SKEW_S:
            return Span(call, own.start_s, own.last_s)
    start_s, end_s = (min(max(at_s + shift_s, 0.0), call.duration_s) for at_s in (span.start_s, span.last_s))
    return Span(call, start_s, end_s)
