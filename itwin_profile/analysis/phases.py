"""Time, energy and utilisation per phase and per epoch, across ranks.

Ranks run side by side, so their times do not add up, but their GPUs do.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from itwin_profile.analysis.results import EpochSummary, PhaseSummary
from itwin_profile.common.arithmetic import ratio
from itwin_profile.common.units import format_duration, mean
from itwin_profile.recording.steps import StepRecord
from itwin_profile.recording.tallies import PHASE, PHASE_USAGE
from itwin_profile.timeline import gpus as timeline
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Piece, Span
from itwin_profile.timeline.usage import Usage

PhasePath = tuple[str, ...]

_MIN_PHASE_COVERAGE = 0.75  # A few of its spans may be unmeasured. The energy is then the others', with its coverage.


def summarize_phases(calls: list[Call]) -> list[PhaseSummary]:
    """Each phase is followed by those inside it."""
    by_path: dict[PhasePath, list[Call]] = defaultdict(list)
    gpu_times_s: dict[str, list[tuple[Call, float]]] = defaultdict(list)
    for call in calls:
        for name in call.tallies.names(PHASE):
            if round(call.tallies.total(name)[0]) > 0:
                by_path[name[1:]].append(call)
        if gpu_times := StepRecord.from_profile(call.stream.profile).gpu_times:
            for text, seconds in gpu_times.phases_s.items():
                gpu_times_s[text].append((call, seconds))

    order = {path: position for position, path in enumerate(by_path)}
    paths = sorted(by_path, key=lambda path: [order.get(path[: depth + 1], -1) for depth in range(len(path))])
    has_energy = any(trace.has_energy for call in calls for trace in call.gpus)
    return [_summarize_phase(path, by_path[path], gpu_times_s["/".join(path)], has_energy) for path in paths]


def summarize_epochs(calls: list[Call]) -> list[EpochSummary]:
    """A later call's epochs are numbered on from the earlier ones."""
    spans: dict[int, list[Span]] = defaultdict(list)
    samples: dict[int, int] = defaultdict(int)
    next_number: dict[int | None, int] = defaultdict(int)
    for call in calls:
        first = next_number[call.rank]
        for event in call.stream.events("epoch"):
            number = first + event["number"]
            spans[number].append(Span(call, event["start_s"], event["start_s"] + event["seconds"]))
            samples[number] += event.get("samples", 0)
            next_number[call.rank] = number + 1
    return [_summarize_epoch(number, spans[number], samples[number]) for number in sorted(spans)]


def _summarize_phase(
    path: PhasePath, calls: list[Call], gpu_times_s: list[tuple[Call, float]], has_energy: bool
) -> PhaseSummary:
    totals = [(call, call.tallies.total((PHASE, *path))) for call in calls]
    count = round(max(_by_rank((call, amounts[0]) for call, amounts in totals)))
    duration_s = mean(_by_rank((call, amounts[1]) for call, amounts in totals))
    usage = _phase_usage(path, calls)
    is_known = usage.is_energy_certain and usage.energy_coverage >= _MIN_PHASE_COVERAGE
    reason = None
    if not is_known:
        reason = _why_no_energy(usage, duration_s / count, calls) if has_energy else "no GPU energy was measured"
    return PhaseSummary(
        name=path[-1],
        path="/".join(path),
        depth=len(path) - 1,
        count=count,
        duration_s=duration_s,
        gpu_energy_J=usage.energy_J if is_known else None,
        gpu_utilization_percent=usage.span_busy_percent,
        coverage=round(usage.energy_coverage, 3),
        reason=reason,
        gpu_time_s=mean(_by_rank(gpu_times_s)) if gpu_times_s else None,
    )


def _phase_usage(path: PhasePath, calls: list[Call]) -> Usage:
    """A phase has too many spans to cut each, so the sampler has tallied their usage."""
    tallies = {call.stream: call.tallies for call in calls}

    def measure(piece: Piece) -> Usage:
        own, number = tallies[piece.trace.stream], str(piece.trace.device["number"])
        # An end that is not trimmed takes in every tally beyond it.
        start_s = piece.start_s if piece.start_s > 0 else -math.inf
        end_s = piece.end_s if piece.end_s < piece.trace.duration_s else math.inf
        seconds = own.gain((PHASE, *path), start_s, end_s)[1]
        energy_J, covered_s, busy_s, busy_covered_s, error_J = own.gain((PHASE_USAGE, number, *path), start_s, end_s)
        return Usage(
            gpu_s=seconds,
            busy_s=busy_s,
            busy_covered_s=busy_covered_s,
            sensor_s=seconds,
            energy_J=energy_J,
            energy_covered_s=covered_s,
            error_J=error_J,
        )

    return timeline.usage(timeline.whole(calls), measure)


def _why_no_energy(usage: Usage, mean_s: float, calls: list[Call]) -> str:
    shortest_s = max(call.stream.profile.get("shortest_span_s", 0.0) for call in calls)
    too_short = f"too short for the sensor: {format_duration(mean_s)} on average"
    if mean_s < 0.95 * shortest_s:
        return f"{too_short}, and it needs {format_duration(shortest_s)}"
    if mean_s < 2 * shortest_s or usage.energy_coverage >= _MIN_PHASE_COVERAGE:
        return f"{too_short}, and too much lies at its ends"
    return f"the sensor covered only {usage.energy_coverage:.0%} of it"


def _summarize_epoch(number: int, spans: list[Span], samples: int) -> EpochSummary:
    usage, seconds = timeline.usage(spans), mean(_by_rank((span.call, span.seconds) for span in spans))
    max_power_W = max((trace.max_power_W for span in spans for trace in span.call.gpus), default=0.0)
    min_J, max_J = usage.energy_range_J(max_power_W) if max_power_W else (None, None)
    return EpochSummary(
        epoch=number,
        duration_s=seconds,
        gpu_energy_J=usage.span_energy_J,
        gpu_utilization_percent=usage.span_busy_percent,
        samples_per_s=ratio(samples or None, seconds),
        energy_per_sample_J=ratio(usage.span_energy_J, samples),
        min_energy_J=min_J,
        max_energy_J=max_J,
    )


def _by_rank(amounts: Iterable[tuple[Call, float]]) -> list[float]:
    sums: dict[int | None, float] = defaultdict(float)
    for call, amount in amounts:
        sums[call.rank] += amount
    return list(sums.values())
