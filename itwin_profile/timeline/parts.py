"""A span of a call as a call of its own, for a monitor that was started inside another."""

from dataclasses import replace

import numpy as np

from itwin_profile.common.arithmetic import ratio
from itwin_profile.recording.events import CALL, Event
from itwin_profile.recording.samples import ABSENT, COLUMN_CODES, Flag, Row, or_absent
from itwin_profile.recording.warmup import EPSILON_S
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.traces import Trace, make_traces

_LASTING_EVENTS = ("backend", "device", "device_dropped", "neighbours", "tally")


def part_of(call: Call, start_s: float, end_s: float) -> Call:
    """It has one row for each GPU, no warm-up, and no stages."""
    duration_s = max(end_s - start_s, EPSILON_S)
    rows = [_one_row(trace, start_s, start_s + duration_s) for trace in call.gpus]
    rows = rows or [Row(duration_s, duration_s=duration_s)]
    rows[-1] = rows[-1]._replace(flags=Flag.LAST_DEVICE | Flag.FINAL)

    start = call.stream.start
    settings = replace(start.settings, warmup_time=0)
    start = replace(start, unix_time=start.unix_time + start_s, settings=settings, subject=CALL)
    events = [*call.stream.events(*_LASTING_EVENTS), *_events_between(call, start_s, end_s)]
    events.append({"event": "end", "outcome": "returned", "elapsed_s": duration_s})
    profile = {"shortest_span_s": call.stream.profile.get("shortest_span_s", 0.0)}
    stream = replace(call.stream, start=start, known_events=events, known_profile=profile)

    table = np.array([tuple(row) for row in rows], list(COLUMN_CODES.items()))
    return Call(stream, *make_traces(stream, table), call.tallies.between(start_s, end_s), call.rank)


def _one_row(trace: Trace, start_s: float, end_s: float) -> Row:
    usage = trace.usage(start_s, end_s)
    overlaps = (trace["elapsed_s"] > start_s) & (trace["elapsed_s"] - trace["duration_s"] < end_s)
    return Row(
        usage.gpu_s,
        duration_s=usage.gpu_s,
        device=trace.device["number"],
        energy_J=usage.energy_J if usage.energy_covered_s else ABSENT,
        covered_s=usage.energy_covered_s,
        integrated_s=usage.integrated_s,
        power_W=or_absent(ratio(usage.energy_J, usage.energy_covered_s)),
        utilization_percent=or_absent(usage.busy_percent),
        memory_used_MiB=np.fmax.reduce(trace["memory_used_MiB"][overlaps], initial=ABSENT),
    )


def _events_between(call: Call, start_s: float, end_s: float) -> list[Event]:
    events, epochs = [], 0
    for event in call.stream.events("incident", "cut", "stall", "epoch"):
        key = "start_s" if "start_s" in event else "elapsed_s"
        if not start_s <= event.get(key, 0.0) <= end_s:
            continue
        events.append({**event, key: event.get(key, 0.0) - start_s})
        if event["event"] == "epoch":
            events[-1]["number"] = epochs
            epochs += 1
    return events
