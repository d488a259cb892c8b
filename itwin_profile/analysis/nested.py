"""The part of a call that a monitor inside the measured one spans, from the totals at its two marks."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from itwin_profile.analysis.results import ratio
from itwin_profile.analysis.traces import Call, load_call
from itwin_profile.recording.profile import Usage
from itwin_profile.recording.reader import Stream
from itwin_profile.recording.samples import ABSENT, Flag, Row, or_absent
from itwin_profile.recording.warmup import EPSILON_S

_MARK_TIMEOUT_S = 8.0  # A counter that is read seldom takes 4.5 s to pass a mark.
_LABELS = ("event", "path", "site", "numbered", "shortest_span_s")


def nested_call(stream: Stream, marks: Mapping[int, float]) -> Call:
    """`marks` has the elapsed time of each mark by its number. A mark that was lost leaves the figures unknown."""
    (first, start_s), (last, end_s) = marks.items()
    deadline = time.monotonic() + _MARK_TIMEOUT_S
    while last not in (found := {each["number"]: each for each in stream.read_bulky("mark")}):
        if time.monotonic() > deadline or not Stream(stream.files, stream.start).is_live:
            break
        time.sleep(0.1)
    before, after = found.get(first), found.get(last)
    totals = _difference(after, before) if before and after and before["sampler"] == after["sampler"] else {}
    duration_s, rows = max(end_s - start_s, EPSILON_S), stream.rows()
    overlapping = rows[(rows["elapsed_s"] > start_s) & (rows["elapsed_s"] - rows["duration_s"] < end_s)]
    made = []
    for number in (each for each in totals.get("usage", {}) if before and each in before["usage"]):
        usage, own = Usage(*totals["usage"][number]), overlapping[overlapping["device"] == int(number)]
        row = Row(duration_s, duration_s=duration_s, device=int(number), covered_s=usage.energy_covered_s)
        made.append(
            row._replace(
                energy_J=usage.energy_J if usage.energy_covered_s else ABSENT,
                integrated_s=usage.energy_covered_s * (ratio(own["integrated_s"].sum(), own["covered_s"].sum()) or 0),
                power_W=or_absent(ratio(usage.energy_J, usage.energy_covered_s)),
                utilization_percent=or_absent(ratio(usage.busy_s, usage.busy_covered_s, 100)),
                memory_used_MiB=np.fmax.reduce(own["memory_used_MiB"], initial=ABSENT),
            )
        )
    made = made or [Row(duration_s, duration_s=duration_s)]
    made[-1] = made[-1]._replace(flags=Flag.LAST_DEVICE | Flag.FINAL)
    epochs = [each for each in stream.events("epoch") if start_s <= each["start_s"] < end_s]
    events = [
        *stream.events("backend", "device", "device_dropped", "neighbours"),
        *(each for each in stream.events("incident") if start_s <= each.get("elapsed_s", 0) <= end_s),
        *(
            {**each, "start_s": each["start_s"] - start_s}
            for each in stream.events("stall")
            if start_s <= each["start_s"] < end_s
        ),
        *({**each, "number": number} for number, each in enumerate(epochs)),
        {"event": "end", "outcome": "returned", "elapsed_s": duration_s},
    ]
    start = replace(
        stream.start, unix_time=stream.start.unix_time + start_s, settings=replace(stream.start.settings, warmup_time=0)
    )
    profile = {name: value for name, value in totals.items() if name != "excerpts_s"}
    return load_call(Stream(stream.files, start, events, profile), np.array([tuple(row) for row in made], rows.dtype))


def _difference(after: Any, before: Any) -> Any:
    """Of two sets of totals, at any depth. Phases and lines of code are matched by what they are."""
    if isinstance(after, dict):
        before = before or {}
        return {key: each if key in _LABELS else _difference(each, before.get(key)) for key, each in after.items()}
    if isinstance(after, list) and after and isinstance(after[0], dict):
        earlier = {str(each.get("path") or each["site"]): each for each in before or ()}
        return [_difference(each, earlier.get(str(each.get("path") or each["site"]))) for each in after]
    if isinstance(after, list):
        return [each - other for each, other in zip(after, before or [0] * len(after), strict=False)]
    return after - (before or 0)
