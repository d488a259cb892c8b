"""A job's figures in its steady state."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from itwin_profile.analysis.idle import LocationTime, rank_causes
from itwin_profile.analysis.peaks import peak_tflops
from itwin_profile.analysis.ranks import RankData, span_budget
from itwin_profile.analysis.results import Cause, Steady
from itwin_profile.common.arithmetic import grouped, ratio, total, weighted_mean
from itwin_profile.recording.events import Event
from itwin_profile.recording.reader import Stream
from itwin_profile.recording.steps import Histogram, StepMark, quantile_s, seconds_of
from itwin_profile.settings import Settings
from itwin_profile.timeline import gpus as timeline
from itwin_profile.timeline.gpus import Piece, Span
from itwin_profile.timeline.stages import Stages
from itwin_profile.timeline.usage import add_up

_MIN_METERED_S = 1.0
_MIN_METERED_SHARE = 0.5
_MIN_STRETCHES = 4
_MAX_STRETCHES = 8


class StepPart(NamedTuple):
    """One cause's time in a mean step, and for how much of that the GPU was idle. Shares are of the step."""

    longest_line: Cause
    seconds: float
    idle_s: float
    share: float
    idle_share: float


def step_parts(steady: Steady, knows_idle_time: bool) -> list[StepPart]:
    """The longest first."""
    decided = [cause for cause in steady.idle if knows_idle_time and not cause.is_undecided]
    parts = []
    for name, lines in grouped(steady.time_spent, lambda line: line.cause).items():
        seconds = sum(line.seconds for line in lines)
        idle_s = min(sum(cause.seconds for cause in decided if cause.cause == name), seconds)
        shares = min(seconds / steady.duration_s, 1), idle_s / steady.duration_s
        parts.append(StepPart(lines[0], seconds / steady.steps, idle_s / steady.steps, *shares))
    return sorted(parts, key=lambda part: -part.share)


def summarize_steady(ranks: list[RankData], settings: Settings) -> Steady | None:
    """The ranks of one group step together, so their samples add up and their steps do not."""
    stepping = [(rank, _sum(rank.judged)) for rank in ranks if rank.has_steady_state]
    if not stepping:
        return None
    lead, done = max(stepping, key=lambda pair: pair[1].steps)
    stages = [stages for rank, _ in stepping for stages in rank.judged]
    spans = [span for rank, _ in stepping for span in rank.judged_spans]
    groups = grouped(stepping, lambda pair: pair[0].group).values()
    group_leads = [max((own for _, own in group), key=lambda own: own.steps) for group in groups]
    steps_per_s = sum(own.steps / own.at for own in group_leads)
    steady_s = {call.stream: rank.judged_s for rank, _ in stepping for call in rank.calls}
    power_W = _power_W(spans, steady_s)
    samples_per_s, tokens_per_s, flops_per_s = (
        sum(getattr(own, name) / own.at for _, own in stepping) or None for name in ("samples", "tokens", "flops")
    )
    bins, gpu_bins = _merge([_without_warm_up(own, own.record.step_bins) for own in stages]), _gpu_bins(stages)
    step_bins = gpu_bins if _are_timed(stages) else bins  # A host that runs ahead knows only how long launches take.
    lines = [line for rank, _ in stepping for line in rank.judged_lines]
    sources = {line: text for rank in ranks for line, text in rank.sources.items()}
    return Steady(
        steps=int(done.steps),
        duration_s=done.at,
        step_time_s=quantile_s(step_bins, 0.5),
        step_time_p95_s=quantile_s(step_bins, 0.95),
        steps_per_s=steps_per_s,
        samples_per_s=samples_per_s,
        tokens_per_s=tokens_per_s,
        energy_per_step_J=ratio(power_W, steps_per_s),
        energy_per_sample_J=ratio(power_W, samples_per_s),
        energy_per_token_J=ratio(power_W, tokens_per_s),
        gpu_utilization_percent=timeline.usage(spans).busy_percent,
        **_mfu(flops_per_s, stages, _gpus_in_use(spans, steady_s), settings),  # type: ignore[arg-type]
        tensor_activity_percent=_tensor_activity_percent(spans),
        estimated_mfu_percent=_tensor_activity_percent(spans, at_clock=True),
        gpu_step_time_s=quantile_s(gpu_bins, 0.5),
        noise_percent=100 * _noise(lead.judged, bins),
        time_spent=rank_causes(map(_naming_waits, lines), done.at, len(stepping), idle_only=False, sources=sources),
        idle=rank_causes(lines, done.at, len(stepping), sources=sources),
        waiting_s=span_budget(spans, done.at).waiting_s,
        cycles=sum(len(own.stretches) for own in lead.judged if own.cycle_ends),
        step_allocation_MiB=float(np.median(sizes[:, 0])) if len(sizes := lead.judged[0].call.step_sizes) else None,
    )


def _naming_waits(line: LocationTime) -> LocationTime:
    """Under its function's name, a wait for useful work would look like the slow part of a step."""
    return line._replace(site=line.site._replace(cause="waiting for the GPU's work")) if line.is_wait else line


def _sum(stages: list[Stages]) -> StepMark:
    return StepMark(*map(sum, zip(*(call_stages.steady for call_stages in stages if call_stages.steady), strict=True)))


def _merge(histograms: list[Histogram]) -> Histogram:
    merged: Counter[int] = Counter()
    for histogram in histograms:
        merged.update(histogram)
    return merged


def _gpu_bins(stages: list[Stages]) -> Histogram:
    return _merge([_without_warm_up(own, own.record.gpu_times.step_bins) for own in stages if own.record.gpu_times])


def _without_warm_up(stages: Stages, bins: Histogram) -> Histogram:
    """A warm-up's steps are the slowest."""
    left = stages.warm_up[1].steps - stages.warm_up[0].steps if stages.warm_up else 0
    kept = {}
    for number in sorted(bins, reverse=True):
        kept[number], left = max(bins[number] - left, 0), max(left - bins[number], 0)
    return {number: count for number, count in kept.items() if count} or bins


def _are_timed(stages: list[Stages]) -> bool:
    """Whether CUDA events have timed the steps of every call."""
    return all(own.record.gpu_times and own.record.gpu_times.step_bins for own in stages)


def _share_of_steady_state(piece: Piece, steady_s: Mapping[Stream, float]) -> float:
    """Of its rank's. A job that is requeued on other GPUs has each of them for only a part of its time."""
    return (piece.end_s - piece.start_s) / steady_s[piece.trace.stream]


def _power_W(spans: list[Span], steady_s: Mapping[Stream, float]) -> float | None:
    """The mean power of all sensors together. None if any is not known well."""
    powers_W = []
    pieces = timeline.once_per_sensor(timeline.gpu_pieces(spans))
    for own in grouped(pieces, lambda piece: piece.trace.sensor_uuid).values():
        usage = add_up(piece.usage() for piece in own)
        if usage.energy_covered_s < max(_MIN_METERED_SHARE * usage.sensor_s, _MIN_METERED_S):
            return None
        share = sum(_share_of_steady_state(piece, steady_s) for piece in own)
        powers_W.append(share * usage.energy_J / usage.energy_covered_s)
    return total(powers_W)


def _gpus_in_use(spans: list[Span], steady_s: Mapping[Stream, float]) -> list[tuple[Event, float]]:
    """The `device` event of each GPU, with its share of the steady state."""
    pieces = timeline.once_per_gpu(timeline.gpu_pieces(spans))
    return [(piece.trace.device, _share_of_steady_state(piece, steady_s)) for piece in pieces]


def _mfu(
    flops_per_s: float | None, stages: list[Stages], gpus: list[tuple[Event, float]], settings: Settings
) -> dict[str, float | str | None]:
    precision = next((own.record.precision for own in stages if own.record.precision), None)
    note = next((own.record.flops_note for own in stages if own.record.flops_note), None)
    if note or flops_per_s is None or not gpus:
        return {"mfu_percent": None, "mfu_basis": note if gpus else None}

    job_tflops = 0.0
    for gpu, share in gpus:
        tflops = settings.peak_tflops or peak_tflops(gpu["name"], precision or "bf16", is_shared=bool(gpu["shared"]))
        if tflops is None:
            return {"mfu_percent": None, "mfu_basis": f"the peak of {gpu['name']} is not known, so give peak_tflops"}
        job_tflops += share * tflops
    if not (precision or settings.peak_tflops):  # A card's peaks differ by up to 15 times.
        reached = f"{flops_per_s / 1e12:.3g} TFLOP/s in all"
        return {"mfu_percent": None, "mfu_basis": f"it reached {reached}, in an unknown precision, so give peak_tflops"}

    how = "as given" if settings.peak_tflops else f"in {precision}"
    basis = f"a peak of {job_tflops / sum(share for _, share in gpus):g} TFLOP/s for each GPU, {how}"
    percent = 100 * flops_per_s / 1e12 / job_tflops
    if percent > 100:
        return {"mfu_percent": None, "mfu_basis": f"the FLOPs that were counted exceed {basis}"}
    return {"mfu_percent": percent, "mfu_basis": basis}


def _tensor_activity_percent(spans: list[Span], at_clock: bool = False) -> float | None:
    """Times the clock's share of its highest, it estimates MFU (arXiv 2605.20799). A counter may stick at 0."""
    means = []
    for trace, start_s, end_s, *_ in timeline.gpu_pieces(spans):
        is_inside = (trace["elapsed_s"] - trace["duration_s"] >= start_s) & (trace["elapsed_s"] <= end_s)
        amount, seconds = trace.integral("tensor_activity_percent", is_inside)
        percent = ratio(amount, seconds)
        if at_clock:
            clock_share = ratio(ratio(*trace.integral("sm_clock_MHz", is_inside)), trace.device.get("max_sm_clock_MHz"))
            percent = percent * clock_share if percent and clock_share else None
        means.append((percent, seconds))
    return weighted_mean(means)


def _noise(stages: list[Stages], bins: Histogram) -> float:
    """The relative standard error of the mean step time. Stretches of steps show a drift too, which steps do not."""
    pairs = [pair for own in stages for pair in own.stretches]
    stretches = [(end.at - start.at, end.steps - start.steps) for start, end in pairs if end.steps > start.steps]
    has_cycles = any(own.cycle_ends for own in stages)
    if has_cycles and len(stretches) == 1:  # Its one long step is work that belongs to it, and no noise.
        bins = {
            number: count for number, count in bins.items() if seconds_of(number) < _shortest_cycle_end_s(stages) / 2
        }
    by_stretches = len(stretches) >= (2 if has_cycles else _MIN_STRETCHES)
    if by_stretches:
        parts = np.array_split(np.array(stretches, float), min(len(stretches), _MAX_STRETCHES))
        seconds, steps = np.array([part.sum(axis=0) for part in parts]).T
    else:
        steps = np.array(list(bins.values()) or [1], float)
        seconds = steps * np.array([seconds_of(number) for number in bins] or [1])
    residuals_s = seconds - steps * seconds.sum() / steps.sum()
    squares = residuals_s**2 if by_stretches else residuals_s**2 / np.maximum(steps, 1)
    return math.sqrt(float(squares.sum())) / float(seconds.sum()) if seconds.sum() > 0 else 0.0


def _shortest_cycle_end_s(stages: list[Stages]) -> float:
    return min(step.seconds for own in stages for step in own.cycle_ends)
