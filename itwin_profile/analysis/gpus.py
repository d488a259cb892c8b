"""Each physical GPU's figures, counted once, and how far they can be trusted."""

from collections import Counter

import numpy as np

from itwin_profile.analysis.results import Gap, GPUSummary, ratio, total
from itwin_profile.analysis.traces import Call, Trace, grouped, span_s, without_overlap
from itwin_profile.common.units import format_duration, format_energy, format_ranks
from itwin_profile.recording.samples import FULL_COVERAGE, energy_method

_MAX_GAPS = 20
_DISAGREEMENT = 0.1  # Each sensor is good to about 5%.
_MIN_COMPARISON_S = 3.0
_USUAL_PERIOD_S, _POWER_LAG_S, _USUAL_NOISE = 0.1, 0.6, 0.01
_NOTED_ERROR = 0.03


def summarize_gpus(calls: list[Call]) -> list[GPUSummary]:
    traces = [trace for call in calls for trace in call.gpus]
    job_pids = {(call.stream.start.host, call.stream.start.pid) for call in calls}
    by_gpu = grouped(traces, lambda trace: str(trace.device["uuid"]))
    by_sensor = grouped(traces, lambda trace: trace.sensor_uuid)
    summaries = []
    for uuid, own in by_gpu.items():
        sensor = own[0].sensor_uuid
        # A sensor's energy stands with the GPU that has it, or else with the first GPU that read it.
        holder = sensor if sensor in by_gpu else by_sensor[sensor][0].device["uuid"]
        metered = [trace for trace in by_sensor[sensor] if trace["covered_s"].any()] if holder == uuid else []
        reasons = _reasons_shared(own, job_pids) + ([f"its energy is counted with {holder}"] if holder != uuid else [])
        summaries.append(_summarize(own, metered, reasons))
    return sorted(summaries, key=lambda gpu: (gpu.ranks, gpu.uuid))


def _summarize(own: list[Trace], metered: list[Trace], reasons_shared: list[str]) -> GPUSummary:
    energies, covered_s, integrated_s = [], 0.0, 0.0
    for trace, from_s in without_overlap(metered):
        energies.append(trace.added_after("energy_J", from_s))
        unseen = np.clip((trace["elapsed_s"] - from_s) / trace["duration_s"], 0, 1)
        covered_s += float((trace["covered_s"] * unseen).sum())
        integrated_s += float((trace["integrated_s"] * unseen).sum())
    energy_J, duration_s = total(energies), span_s(own)
    coverage = min(round(ratio(covered_s, span_s([*own, *metered])) or 0.0, 3), 1.0)

    busy, seen_s = np.sum([trace.integral("utilization_percent", trace.logged) for trace in own], axis=0)
    logged_s = sum(float(trace["duration_s"][trace.logged].sum()) for trace in own)
    memory = np.concatenate([trace["memory_used_MiB"] for trace in own])
    gaps = sorted((gap for trace in own for gap in _gaps(trace)), key=lambda gap: -gap.seconds)
    sensor_J, counted_J, disagree = _cross_check([trace for trace, _ in without_overlap(metered)])

    quality = [f"shared: {reason}" for reason in reasons_shared]
    if energy_J is not None and coverage < FULL_COVERAGE:
        quality.append(f"the energy covers only {coverage:.0%} of the time")
    if gaps:
        bridged = "; the counter gives their energy in all, which no interval or phase gets" * (
            coverage >= FULL_COVERAGE
        )
        quality.append(
            f"no readings for {format_duration(sum(gap.seconds for gap in gaps))}, in {len(gaps)} gap(s){bridged}"
        )
    if disagree:
        quality.append(
            f"the counter, which is used, gives {format_energy(counted_J)} where the power sensor "
            f"gives {format_energy(sensor_J)}"
        )
    min_J, max_J, is_doubtful = _energy_range(metered, energy_J, span_s([*own, *metered]) - covered_s)
    if is_doubtful and not disagree:
        quality.append(f"the sensors put the energy between {format_energy(min_J)} and {format_energy(max_J)}")
    if any(trace.profile.sensors.reads_lower_counter for trace in metered):
        quality.append("the energy counter ran low while it was read often, so it was read seldom")
    return GPUSummary(
        uuid=own[0].device["uuid"],
        name=own[0].device["name"],
        host=own[0].stream.start.host,
        ranks=sorted({trace.stream.global_rank for trace in own}),
        duration_s=duration_s,
        energy_J=energy_J,
        energy_method=energy_method(covered_s, integrated_s),
        coverage=coverage,
        mean_power_W=ratio(energy_J, covered_s),
        utilization_percent=ratio(float(busy), float(seen_s)),
        utilization_coverage=min(round(ratio(float(seen_s), logged_s) or 0.0, 3), 1.0),
        peak_memory_MiB=None if np.isnan(memory).all() else float(np.nanmax(memory)),
        shared=bool(reasons_shared),
        gaps=gaps[:_MAX_GAPS],
        power_sensor_energy_J=sensor_J,
        sensors_disagree=disagree,
        quality=quality + _incidents(own),
        min_energy_J=min_J,
        max_energy_J=max_J,
        waiting_s=total([trace.waiting_s for trace, _ in without_overlap(own)]),
        idle_power_W=own[-1].profile.power.idle_W,
        sensors=own[-1].profile.sensors if own[-1].profile.sensors.read_cost_s else None,
    )


def _energy_range(
    metered: list[Trace], energy_J: float | None, uncovered_s: float
) -> tuple[float | None, float | None, bool]:
    """The least and the most energy that the readings allow, and whether that is worth a note."""
    traces = [trace for trace, _ in without_overlap(metered)]
    if energy_J is None or not all(trace.profile.sensors.read_cost_s for trace in traces):
        return None, None, False
    below_J = above_J = noise_J = misdated_J = peak_W = 0.0
    for trace in traces:
        (levels, sensors), joules = trace.profile, trace.added_after("energy_J", 0) or 0.0
        highest_W = max([float(np.nanmax(np.r_[0, trace["power_W"]])), *levels.busy_s_by_W])
        swing_W, peak_W = max(sensors.power_swing_W, highest_W - (levels.lowest_W or 0)), max(peak_W, highest_W)
        period_s = sensors.power_period_s or _USUAL_PERIOD_S
        # The call's ends fall between two updates, and a power sensor that gives a mean trails by half a second.
        ends_s = period_s / 2 + _POWER_LAG_S * bool(trace["integrated_s"].any())
        power_share = 1 / (sensors.counter_to_power or 1.0) - 1
        below_J += ends_s * swing_W + joules * max(-power_share, 0)
        above_J += ends_s * swing_W + joules * max(power_share, 0)
        noise_J += joules * (sensors.counter_to_power_error or _USUAL_NOISE)
        misdated_J += period_s * highest_W  # The first or last reading may be taken for the update beside it.
    is_doubtful = max(below_J, above_J) > max(_NOTED_ERROR * energy_J - noise_J, _NOTED_ERROR / 2 * energy_J, noise_J)
    either_J = noise_J + misdated_J
    return max(energy_J - below_J - either_J, 0.0), energy_J + above_J + either_J + uncovered_s * peak_W, is_doubtful


def _reasons_shared(traces: list[Trace], job_pids: set[tuple[str, int]]) -> list[str]:
    reasons = list(dict.fromkeys(trace.device["shared"] for trace in traces if trace.device["shared"]))
    if len(ranks := {trace.stream.global_rank for trace in traces}) > 1:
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
        reasons.append(
            f"the figures include other processes on it (pid {', '.join(map(str, sorted(foreign_pids)[:5]))})"
        )
    return reasons


def _gaps(trace: Trace) -> list[Gap]:
    is_read = ~(np.isnan(trace["power_W"]) & np.isnan(trace["utilization_percent"]))
    if not is_read.any():
        return []
    ends = trace["elapsed_s"][is_read]
    gap_starts, gap_ends = np.r_[0.0, ends], np.r_[ends - trace["duration_s"][is_read], trace.duration_s]
    is_gap = gap_ends - gap_starts > trace.device.get("longest_pause_s", 0.25)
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
            # The sensor's mean trails by up to 1.5 s, which moves this much energy across the ends.
            lag_J += 1.5 * float(np.ptp(np.r_[trace["power_W"][both], trace["sensor_power_W"][both]]))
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
