"""The figures of the script's own MLflow runs in a job of several ranks, which only finalizing sees together."""

from collections.abc import Callable

import numpy as np

from itwin_profile.analysis.curves import launches
from itwin_profile.analysis.traces import Call, Trace
from itwin_profile.delivery.job_totals import launch_curves
from itwin_profile.delivery.script_runs import SpanTotals, SpanWriter
from itwin_profile.recording.events import Start
from itwin_profile.recording.profile import Usage
from itwin_profile.recording.spans import RunSpan, RunSpans

_MAX_SKEW_S = 1.0  # between the times at which two ranks enter the same run


def write_run_totals(writer: Callable[[Start], SpanWriter], calls: list[Call], job_run_id: str) -> None:
    """Give each of the script's own runs the curves and totals of all ranks, over the time for which it was open."""
    spans = {id(call): RunSpans(job_run_id, call.stream.events("run")).spans for call in calls}
    totals: dict[str, SpanTotals] = {}
    for lead in (call for call in calls if call.rank == 0 and call.stream.start.rank.world_size > 1):
        if not spans[id(lead)]:
            continue
        launch = next(each for each in launches(calls) if any(call is lead for call in each))
        curves = launch_curves(launch, warmup_s=0.0)
        for span in spans[id(lead)]:
            start, end = lead.host.start + span.start_s, lead.host.start + span.end_s(lead.duration_s)
            usages: dict[str, Usage] = {}
            for call in launch:
                own = next((each for each in spans[id(call)] if _is_same(each, call, span, lead)), None)
                for trace in call.gpus:
                    exact = own.usage.get(trace.device["number"]) if own and own.usage else None
                    usages[trace.sensor_uuid] = max(
                        usages.get(trace.sensor_uuid, Usage()), exact or _usage(trace, start, end)
                    )
            totals[span.run_id] = totals.get(span.run_id, SpanTotals()).plus(list(usages.values()), end - start)
            points = [each._replace(step=0) for each in curves if start < each.timestamp_ms / 1e3 <= end]
            writer(lead.stream.start).write(span, points, totals[span.run_id].to_point(round(1e3 * end)))


def _is_same(span: RunSpan, call: Call, leads_span: RunSpan, lead: Call) -> bool:
    skew_s = call.host.start + span.start_s - lead.host.start - leads_span.start_s
    return span.run_id == leads_span.run_id and abs(skew_s) < _MAX_SKEW_S


def _usage(trace: Trace, start: float, end: float) -> Usage:
    """Between two Unix times, from the rows."""
    shares = np.clip((trace["elapsed_s"] - (start - trace.start)) / trace["duration_s"], 0, 1)
    shares -= np.clip((trace["elapsed_s"] - (end - trace.start)) / trace["duration_s"], 0, 1)
    before_J, after_J = (trace.added_after("energy_J", at - trace.start) or 0.0 for at in (start, end))
    seen_s = shares * trace["duration_s"] * ~np.isnan(trace["utilization_percent"])
    busy_s = float(np.nansum(seen_s * trace["utilization_percent"])) / 100
    return Usage(before_J - after_J, float((shares * trace["covered_s"]).sum()), busy_s, float(seen_s.sum()))
