"""Each physical GPU's figures, counted once, and how far they can be trusted."""

from collections import Counter

import numpy as np

from itwin_profile.analysis.results import Gap, GPUSummary
from itwin_profile.common.arithmetic import grouped, ratio
from itwin_profile.common.units import format_duration, format_energy, format_ranks
from itwin_profile.recording.profile import POWER_LAG_S, USUAL_POWER_PERIOD_S
from itwin_profile.recording.samples import FULL_COVERAGE, energy_method
from itwin_profile.timeline import gpus as timeline
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Piece
from itwin_profile.timeline.traces import Trace
from itwin_profile.timeline.usage import Usage, add_up

_MAX_GAPS = 20
_MAX_NAMED_PIDS = 5
_MIN_GAP_S = 0.25  # unless the source is slower
_DISAGREEMENT = 0.1  # Each sensor is good to about 5%.
_MIN_COMPARISON_S = 3.0
_MAX_POWER_TRAIL_S = 1.5  # by which the power sensor's mean may follow the counter
_USUAL_NOISE = 0.01  # assumed, where the counter has not been compared with the power
_NOTED_ERROR = 0.03  # the accuracy that the docs give


def summarize_gpus(calls: list[Call]) -> list[GPUSummary]:
    pieces = timeline.gpu_pieces(timeline.whole(calls))
    by_gpu = grouped(pieces, lambda piece: piece.trace.uuid)
    by_sensor = grouped(timeline.once_per_sensor(pieces), lambda piece: piece.trace.sensor_uuid)
    ranks = {call.stream: call.rank for call in calls}
    job_pids = {(call.stream.start.host, call.stream.start.pid) for call in calls}

    summaries = []
    for uuid, own in by_gpu.items():
        # A launcher's trace only fills in the times before and after the ranks, and says nothing else of the GPU.
        traces = [piece.trace for piece in own if not piece.is_helper] or [piece.trace for piece in own]
        numbers = sorted({number for trace in traces if (number := ranks[trace.stream]) is not None})
        reasons = _reasons_shared(traces, numbers, job_pids)

        # A sensor's energy stands with the GPU that has it, or else with the first GPU that read it.
        sensor = traces[0].sensor_uuid
        metered = by_sensor.get(sensor, [])
        holder = sensor if sensor in by_gpu or not metered else metered[0].trace.uuid
        if holder != uuid:
            metered = []
            reasons.append(f"its energy is counted with {holder}")
        summaries.append(_summarize(traces, numbers, _usage(timeline.once_per_gpu(own)), metered, reasons))
    return sorted(summaries, key=lambda gpu: (gpu.ranks, gpu.uuid))


def _usage(pieces: list[Piece]) -> Usage:
    return add_up(piece.usage() for piece in pieces)


def _summarize(
    traces: list[Trace], ranks: list[int], usage: Usage, metered: list[Piece], reasons_shared: list[str]
) -> GPUSummary:
    """`metered` are the pieces of its sensor, and `usage` is of the GPU itself."""
    energy, sensors = _usage(metered), traces[-1].profile.sensors
    energy_J, coverage = energy.energy_J if energy.energy_covered_s else None, round(energy.energy_coverage, 3)
    metering = [piece for piece in metered if piece.trace.has_energy]
    metering = [piece for piece in metering if not piece.is_helper] or metering
    peak_MiB = np.fmax.reduce([np.fmax.reduce(trace["memory_used_MiB"]) for trace in traces])
    gaps = sorted((gap for trace in traces for gap in _gaps(trace)), key=lambda gap: -gap.seconds)
    sensor_J, counted_J, disagree = _cross_check(list(dict.fromkeys(piece.trace for piece in metering)))
    min_J, max_J, is_doubtful = _energy_range(metering, energy_J, energy.sensor_s - energy.energy_covered_s)

    quality = [f"shared: {reason}" for reason in reasons_shared]
    if energy_J is not None and coverage < FULL_COVERAGE:
        quality.append(f"the energy covers only {coverage:.0%} of the time")
    if gaps:
        quality.append(f"no readings for {format_duration(sum(gap.seconds for gap in gaps))}, in {len(gaps)} gap(s)")
        if coverage >= FULL_COVERAGE:
            quality[-1] += "; the counter gives their energy in all, which no interval or phase gets"
    if disagree:
        quality.append(
            f"the counter, which is used, gives {format_energy(counted_J)} where the power sensor "
            f"gives {format_energy(sensor_J)}"
        )
    elif is_doubtful:
        quality.append(f"the sensors put the energy between {format_energy(min_J)} and {format_energy(max_J)}")
    if any(piece.trace.profile.sensors.reads_lower_counter for piece in metering):
        quality.append("the energy counter ran low while it was read often, so it was read seldom")

    return GPUSummary(
        uuid=traces[0].uuid,
        name=traces[0].device["name"],
        host=traces[0].stream.start.host,
        ranks=ranks,
        duration_s=usage.gpu_s,
        energy_J=energy_J,
        energy_method=energy_method(energy.energy_covered_s, energy.integrated_s),
        coverage=coverage,
        mean_power_W=ratio(energy_J, energy.energy_covered_s),
        utilization_percent=usage.busy_percent,
        utilization_coverage=round(usage.busy_coverage, 3),
        peak_memory_MiB=None if np.isnan(peak_MiB) else float(peak_MiB),
        shared=bool(reasons_shared),
        gaps=gaps[:_MAX_GAPS],
        power_sensor_energy_J=sensor_J,
        sensors_disagree=disagree,
        quality=quality + _incidents(traces),
        min_energy_J=min_J,
        max_energy_J=max_J,
        waiting_s=usage.waiting_s if any(trace.waiting_s is not None for trace in traces) else None,
        idle_power_W=traces[-1].profile.power.idle_W,
        sensors=sensors if sensors.read_cost_s else None,
    )


def _energy_range(
    metered: list[Piece], energy_J: float | None, uncovered_s: float
) -> tuple[float | None, float | None, bool]:
    """The least and the most energy that the readings allow, and whether that is worth a note."""
    if energy_J is None or not all(piece.trace.profile.sensors.read_cost_s for piece in metered):
        return None, None, False
    below_J = above_J = noise_J = misdated_J = peak_W = 0.0
    for piece in metered:
        (levels, sensors), usage = piece.trace.profile, piece.usage()
        joules, highest_W = usage.energy_J, piece.trace.max_power_W
        swing_W, peak_W = max(sensors.power_swing_W, highest_W - (levels.lowest_W or 0)), max(peak_W, highest_W)
        period_s = sensors.power_period_s or USUAL_POWER_PERIOD_S
        # The call's ends fall between two updates, and a power sensor that gives a mean trails by half a second.
        ends_s = period_s / 2 + (POWER_LAG_S if usage.integrated_s else 0.0)
        power_share = 1 / (sensors.counter_to_power or 1.0) - 1
        below_J += ends_s * swing_W + joules * max(-power_share, 0)
        above_J += ends_s * swing_W + joules * max(power_share, 0)
        noise_J += joules * (sensors.counter_to_power_error or _USUAL_NOISE)
        misdated_J += period_s * highest_W  # The first or last reading may be taken for the update beside it.
    is_doubtful = max(below_J, above_J) > max(_NOTED_ERROR * energy_J - noise_J, _NOTED_ERROR / 2 * energy_J, noise_J)
    either_J = noise_J + misdated_J
    return max(energy_J - below_J - either_J, 0.0), energy_J + above_J + either_J + uncovered_s * peak_W, is_doubtful


def _reasons_shared(traces: list[Trace], ranks: list[int], job_pids: set[tuple[str, int]]) -> list[str]:
    reasons = list(dict.fromkeys(trace.device["shared"] for trace in traces if trace.device["shared"]))
    if len(ranks) > 1:
        reasons.append(f"{format_ranks(ranks)} use it, and it counts once")
    foreign_pids = {
        pid
        for trace in traces
        for event in trace.stream.events("neighbours")
        for pid in event["pids"]
        if event["device"] == trace.device["number"]
        and (event.get("is_other_job") or (trace.stream.start.host, pid) not in job_pids)
    }
    if foreign_pids:
        pids = ", ".join(map(str, sorted(foreign_pids)[:_MAX_NAMED_PIDS]))
        reasons.append(f"the figures include other processes on it (pid {pids})")
    return reasons


def _gaps(trace: Trace) -> list[Gap]:
    is_read = ~(np.isnan(trace["power_W"]) & np.isnan(trace["utilization_percent"]))
    if not is_read.any():
        return []
    ends = trace["elapsed_s"][is_read]
    gap_starts, gap_ends = np.r_[0.0, ends], np.r_[ends - trace["duration_s"][is_read], trace.duration_s]
    is_gap = gap_ends - gap_starts > trace.device.get("longest_pause_s", _MIN_GAP_S)
    return [
        Gap(float(start), float(end - start)) for start, end in zip(gap_starts[is_gap], gap_ends[is_gap], strict=True)
    ]


def _cross_check(traces: list[Trace]) -> tuple[float | None, float | None, bool]:
    """The power sensor's energy and the counter's, over the intervals that have both."""
    sensor_J = counted_J = seconds = lag_J = 0.0
    for trace in traces:
        both = (trace["integrated_s"] == 0) & ~np.isnan(trace["sensor_power_W"]) & ~np.isnan(trace["power_W"])
        if both.any():
            sensor_J += trace.integral("sensor_power_W", both)[0]
            joules, known_s = trace.integral("power_W", both)
            counted_J, seconds = counted_J + joules, seconds + known_s
            # Its trailing moves this much energy across the ends.
            lag_J += _MAX_POWER_TRAIL_S * float(np.ptp(np.r_[trace["power_W"][both], trace["sensor_power_W"][both]]))
    if seconds < _MIN_COMPARISON_S:
        return None, None, False
    return sensor_J, counted_J, abs(counted_J - sensor_J) > _DISAGREEMENT * sensor_J + lag_J


def _incidents(traces: list[Trace]) -> list[str]:
    messages = Counter(
        event["message"]
        for trace in traces
        for event in trace.stream.events("incident")
        if event["device"] == trace.device["number"] or (event["kind"] == "guess" and not trace.device.get("confirmed"))
    )
    return [message if count <= len(traces) else f"{message} ({count} times)" for message, count in messages.items()]
