"""The whole job in one `Summary`."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from itwin_profile.analysis.findings import find
from itwin_profile.analysis.gpus import summarize_gpus
from itwin_profile.analysis.idle import rank_causes
from itwin_profile.analysis.nested import nested_call
from itwin_profile.analysis.phases import summarize_epochs, summarize_phases
from itwin_profile.analysis.ranks import RankData, missing_ranks
from itwin_profile.analysis.results import (
    BUSY_ENOUGH_PERCENT,
    Cause,
    Footprint,
    GPUSummary,
    Summary,
    format_cause_time,
    ratio,
    total,
    weighted_mean,
)
from itwin_profile.analysis.steady import summarize_steady
from itwin_profile.analysis.traces import Call, grouped, load_call, span_s, without_overlap
from itwin_profile.common.carbon import SOURCE, find_region
from itwin_profile.common.units import JOULES_PER_KWH, format_duration, format_ranks
from itwin_profile.errors import RecordingError
from itwin_profile.recording.events import UNKNOWN_RANKS
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.reader import Recording, open_stream
from itwin_profile.settings import DEMO_BACKEND, Settings

_LOW_TENSOR_PERCENT = 30  # Two jobs on H100s that both read 100% busy had 11% and 58%.
_FIRST_WRITE_TIMEOUT_S = 2.0
_MAX_DAMAGE_NOTES = 10
_NOTED_SHARE, _NOTED_S = 0.05, 1.0


def load_calls(recording: Recording) -> list[Call]:
    return [load_call(stream) for stream in recording.calls]


def summarize(recording: Recording, prices: Mapping[str, Any] | None = None) -> Summary:
    """`prices` overrides the recorded `carbon_intensity`, the other prices, `pue` and `peak_tflops`."""
    return summarize_calls(recording.job_id, load_calls(recording), prices)


def summarize_call(job_folder: Path, rank: int, call_id: str, marks: Mapping[int, float] | None = None) -> Summary:
    """One rank's part of one call, or what lies between two `marks` of it."""
    files = StreamFiles(rank_folder(job_folder, rank), call_id)
    deadline = time.monotonic() + _FIRST_WRITE_TIMEOUT_S * bool(marks)
    while not (stream := files.events.exists() and open_stream(files)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if not stream:
        raise RecordingError(f"nothing of this call has been recorded in {job_folder}")
    call = nested_call(stream, marks) if marks else load_call(stream)
    return summarize_calls(stream.start.job.job_id, [call], one_rank=True)


def summarize_calls(
    job_id: str, calls: list[Call], prices: Mapping[str, Any] | None = None, one_rank: bool = False
) -> Summary:
    """With `one_rank`, the other ranks are not expected, and so not missing."""
    ranks = [RankData(own) for _, own in sorted(grouped(calls, lambda call: call.rank).items())]
    gpus, missing = summarize_gpus(calls), missing_ranks(calls)
    duration_s, energy_J = span_s(call.host for call in calls), total([gpu.energy_J for gpu in gpus])
    simulations = [event for call in calls for event in call.stream.events("backend") if event["simulated"]]
    follows_job = all(event.get("name") == DEMO_BACKEND for event in simulations)
    is_running = any(call.stream.is_live for rank in ranks for call in rank.calls if call not in rank.replaced)
    sources = {line: text for rank in ranks for line, text in rank.sources.items()}
    spent = [each for rank in ranks for each in rank.spent]
    idle = rank_causes(spent, duration_s, len(ranks), sources=sources)
    time_spent = rank_causes(spent, duration_s, len(ranks), idle_only=False, sources=sources)
    idle_s = weighted_mean([(rank.summary.idle_s, 1) for rank in ranks])
    steps = max((rank.count("steps") for rank in ranks), default=0)  # Ranks step together.
    samples, tokens = (sum(rank.count(what) for rank in ranks) for what in ("samples", "tokens"))
    cpu_energy_J = _cpu_energy_J(calls)
    latest = calls[-1].stream.start if calls else None
    settings = _with_prices(latest.settings if latest else Settings(), prices or {})
    gpu_hours = sum(gpu.duration_s for gpu in gpus) / 3600
    summary = Summary(
        job_id=job_id,
        complete=bool(ranks) and all(rank.summary.complete for rank in ranks) and (one_rank or not missing),
        running=is_running,
        failed=any(rank.has_failed for rank in ranks),
        simulated=bool(simulations),
        follows_job=follows_job,
        verdict="",
        started_at=calls[0].stream.start.unix_time if calls else None,
        strategy=latest.strategy if latest else None,
        world_size=max((call.stream.start.rank.world_size for call in calls), default=0),
        missing_ranks=[] if one_rank else missing,
        duration_s=duration_s,
        gpu_hours=gpu_hours,
        gpu_energy_J=energy_J,
        gpu_utilization_percent=weighted_mean([(gpu.utilization_percent, gpu.duration_s) for gpu in gpus]),
        cpu_energy_J=cpu_energy_J,
        idle_s=idle_s,
        collective_s=weighted_mean([(rank.summary.collective_s, 1) for rank in ranks]),
        steps=steps,
        samples=samples,
        tokens=tokens,
        steps_per_s=ratio(steps or None, duration_s),
        samples_per_s=ratio(samples or None, duration_s),
        tokens_per_s=ratio(tokens or None, duration_s),
        energy_per_step_J=ratio(energy_J, steps),
        energy_per_sample_J=ratio(energy_J, samples),
        energy_per_token_J=ratio(energy_J, tokens),
        footprint=_footprint(energy_J, cpu_energy_J, settings),
        gpus=gpus,
        ranks=[rank.summary for rank in ranks],
        phases=summarize_phases(calls),
        epochs=summarize_epochs(calls),
        idle=idle,
        time_spent=time_spent,
        findings=find(ranks, not missing and not simulations, settings.gpu_hour_price) if follows_job else [],
        quality=_quality(ranks, gpus, [] if one_rank else missing, is_running),
        waiting_s=weighted_mean([(rank.summary.waiting_s, 1) for rank in ranks]),
        unmeasured_s=weighted_mean([(rank.summary.unmeasured_s, 1) for rank in ranks]),
        gpu_energy_coverage=_energy_coverage(gpus, len(ranks), [] if one_rank else missing),
        warmup_s=max((call.host.skipped_s for call in calls), default=0.0),
        gpu_utilization_coverage=weighted_mean([(gpu.utilization_coverage, gpu.duration_s) for gpu in gpus]),
        startup_s=max((rank.startup_s for rank in ranks if rank.startup_s is not None), default=None),
        steady=summarize_steady(ranks, settings),
        gpu_cost=ratio(settings.gpu_hour_price, 1, gpu_hours) if gpus else None,
        name=latest.job.name if latest else None,
        restarts=max((len(rank.replaced) for rank in ranks), default=0),
        knows_all_ranks=not any(
            event["kind"] == UNKNOWN_RANKS for call in calls for event in call.stream.events("incident")
        ),
    )
    return replace(summary, verdict=_with_steady_state(_verdict(summary), summary))


def _with_prices(settings: Settings, prices: Mapping[str, Any]) -> Settings:
    """A region that is given now beats an intensity that was recorded."""
    return replace(replace(settings, carbon_intensity=None) if "carbon_region" in prices else settings, **prices)


def _energy_coverage(gpus: list[GPUSummary], ranks: int, missing: list[int]) -> float | None:
    """A missing rank counts as an unmeasured one of the usual size."""
    own = [gpu for gpu in gpus if gpu.energy_J is not None or not gpu.shared]  # The others are counted with another.
    coverage = weighted_mean([(gpu.coverage, gpu.duration_s) for gpu in own])
    return ratio(coverage, ranks + len(missing), ranks) if coverage else None


def _cpu_energy_J(calls: list[Call]) -> float | None:
    """Every rank on a machine reads the same counters."""
    by_host = grouped((call.host for call in calls), lambda trace: trace.stream.start.host)
    return total(
        [
            trace.added_after("cpu_energy_J", from_s)
            for own in by_host.values()
            for trace, from_s in without_overlap(own)
        ]
    )


def _footprint(gpu_energy_J: float | None, cpu_energy_J: float | None, settings: Settings) -> Footprint | None:
    energy_J, intensity, price = (
        total([gpu_energy_J, cpu_energy_J]),
        settings.carbon_intensity,
        settings.electricity_price,
    )
    region = find_region(settings.carbon_region or "") if intensity is None else None
    intensity = region.g_per_kWh if region else intensity
    if energy_J is None or (intensity is None and price is None):
        return None
    kWh = energy_J / JOULES_PER_KWH * settings.pue
    parts = {"GPU boards": gpu_energy_J, "CPU packages": cpu_energy_J}
    counted = " and ".join(name for name, joules in parts.items() if joules is not None)
    return Footprint(
        kWh,
        None if intensity is None else kWh * intensity,
        None if price is None else kWh * price,
        f"{counted}, times a PUE of {settings.pue:g}; not the rest of the node, the network, storage or manufacture"
        + (
            f". The intensity is the mean of {region.names[0]} in {region.year}, {intensity:g} g/kWh, from {SOURCE}"
            if region
            else ""
        ),
    )


def _verdict(summary: Summary) -> str:
    duration_s, is_simulated, gpus = summary.duration_s, not summary.follows_job, summary.gpus
    idle_s, idle, time_spent = None if is_simulated else summary.idle_s, summary.idle, summary.time_spent

    def listed(causes: list[Cause]) -> str:
        major = [cause for cause in causes[:3] if cause.seconds >= 0.02 * duration_s]
        return ", ".join(
            f"{format_cause_time(cause)} {cause.cause}" + f" ({cause.location})" * bool(cause.location)
            for cause in major
        )

    if not duration_s:
        return "Nothing has been measured."
    if idle_s is None:
        why = (
            "The GPU readings are simulated"
            if is_simulated
            else "No GPU utilisation was measured"
            if gpus
            else "No GPU was measured"
        )
        return f"{why}. The time went to: {listed(time_spent)}" if listed(time_spent) else f"{why}."
    unmeasured_s, measured_s = summary.unmeasured_s or 0.0, summary.measured_s
    is_partial = unmeasured_s > max(_NOTED_SHARE * duration_s, _NOTED_S)
    span = f"of the {format_duration(measured_s)} that were measured" if is_partial else "of the run"
    rest = f" Nothing is known of the other {format_duration(unmeasured_s)}." * is_partial
    idle_share, waiting_share = summary.idle_percent / 100, summary.waiting_percent / 100
    if waiting_share > max(idle_share, _NOTED_SHARE):
        idle_part = f", and it was idle for {idle_share:.0%}" * (idle_share >= _NOTED_SHARE)
        return (
            f"GPU waiting {waiting_share:.0%} {span}: it read as busy but drew about its idle power{idle_part}.{rest}"
        )
    waiting = f", and waiting at idle power for {waiting_share:.0%}" * (waiting_share >= _NOTED_SHARE)
    if 100 - summary.idle_percent - summary.waiting_percent >= BUSY_ENOUGH_PERCENT:
        return f"GPU busy {1 - idle_share - waiting_share:.0%} {span}{waiting}.{rest}"
    causes = f": {listed(idle)}" + "." * is_partial if listed(idle) else "."
    return f"GPU idle {idle_share:.0%} {span}{waiting}{causes}{rest}"


def _with_steady_state(verdict: str, summary: Summary) -> str:
    steady = summary.steady
    if steady is None or steady.gpu_utilization_percent is None or not summary.knows_idle_time:
        return verdict
    percent, tensor_percent = steady.gpu_utilization_percent, steady.tensor_activity_percent
    if percent >= BUSY_ENOUGH_PERCENT and tensor_percent is not None and tensor_percent < _LOW_TENSOR_PERCENT:
        work = f"but its tensor cores were active only {tensor_percent:.0f}% of the time, so it does little work"
        return f"{verdict.rstrip('.')}. In the steady state it read {percent:.0f}% busy, {work}."
    waiting = ", its waiting included" * ((steady.waiting_s or 0) >= _NOTED_SHARE * steady.duration_s)
    if abs(100 - percent - summary.idle_percent) >= 100 * _NOTED_SHARE:
        return f"{verdict.rstrip('.')}. In the steady state it was busy {percent:.0f}% of the time{waiting}."
    return verdict


def _quality(ranks: list[RankData], gpus: list[GPUSummary], missing: list[int], is_running: bool) -> list[str]:
    notes = [f"no recording from {format_ranks(missing)}: the totals leave that out"] if missing else []
    notes += [] if ranks else ["the recording has no measurement"]
    damaged = {rank.rank: [path for call in rank.calls for path in call.stream.damaged_files] for rank in ranks}
    for path in sorted(path for paths in damaged.values() for path in paths)[:_MAX_DAMAGE_NOTES]:
        notes.append(f"{path.parent.name}/{path.name} is damaged: the figures lack what could not be read")
    if unfinished := [rank.rank for rank in ranks if not rank.summary.complete and not damaged[rank.rank]]:
        notes.append(
            f"{format_ranks(unfinished)}: {'still running' if is_running else 'stopped before the call ended'}"
        )
    if restarts := max((len(rank.replaced) for rank in ranks), default=0):
        notes.append(f"restarted {restarts} time(s): the totals include every attempt, and not the time between them")
    if unmetered := [gpu for gpu in gpus if gpu.energy_J is None and not gpu.shared]:
        notes.append(
            f"no energy from {format_ranks({rank for gpu in unmetered for rank in gpu.ranks})}: the total lacks it"
        )
    general = [
        (event["message"], rank.rank)
        for rank in ranks
        for call in rank.calls
        for event in call.stream.events("incident")
        if event["device"] is None and event["kind"] != "guess"
    ]
    for message, pairs in grouped(general, lambda pair: pair[0]).items():
        notes.append(message if len(ranks) == 1 else f"{format_ranks({rank for _, rank in pairs})}: {message}")
    return notes
