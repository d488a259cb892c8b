"""What is worth changing: each finding with its evidence, its cost, and what to try."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from itwin_profile.analysis.advice import complete, finding, judged_span, speedup_without, whose
from itwin_profile.analysis.diagnosis import diagnose, has_slow_tail
from itwin_profile.analysis.idle import LocationTime, group_key
from itwin_profile.analysis.kinds import KINDS, matters
from itwin_profile.analysis.ranks import RankData, span_budget
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_CLOCK_LOSS, MIN_JUDGED_S
from itwin_profile.backends.base import Throttle
from itwin_profile.common.arithmetic import grouped, ratio, times, total
from itwin_profile.common.units import format_duration, format_number, format_ranks
from itwin_profile.recording.lines import BACKWARD, WAITING_FOR_RANKS
from itwin_profile.timeline.gpus import Span
from itwin_profile.timeline.traces import Trace

_GROWTH_PARTS = 6
_MIN_GROWTH_MIB = {"memory_used_MiB": 200, "host_memory_used_MiB": 1024}
_THROTTLE_ADVICE = {
    Throttle.POWER: (
        "a lowered power limit",
        "Raise the limit if you may (nvidia-smi -pl); a power-capped GPU is slower, though often more efficient.",
    ),
    Throttle.HEAT: ("heat", "Have the node's cooling checked, or move to another node."),
    Throttle.BRAKE: ("its power brake", "Have the node's power supply checked, or move to another node."),
}
_MAX_DURATION_SPREAD = 0.1


def find(ranks: list[RankData], sees_whole_job: bool, gpu_hour_price: float | None = None) -> list[Finding]:
    """The most urgent first. Findings with the same advice are merged, and the worst rank speaks for all."""
    straggler = next(_straggler(ranks), None)
    # What keeps one rank after the last step is what the others wait for there, unless the job never ended.
    is_tail_explained = any(map(has_slow_tail, ranks)) and all(rank.summary.outcome == "returned" for rank in ranks)
    own = {rank: _own_findings(rank, straggler, is_tail_explained) for rank in ranks}
    each_rank = []
    for rank, found in own.items():
        if straggler is None:  # A straggler is what the others wait for.
            found = [*found, *_waiting(rank, ranks, is_tail_explained)]
            found = _without_others_seconds(rank, found, own)
        elif straggler.rank == rank.rank:
            straggler, found = _without_overlap(straggler, found)
        each_rank += found
    findings = [_merge(same) for same in grouped(each_rank, lambda found: (found.kind, found.advice)).values()]
    findings += [*filter(None, [straggler]), *(_unused_gpus(ranks) if sees_whole_job else ())]
    duration_s = max((rank.duration_s for rank in ranks), default=0.0)

    def gain(found: Finding) -> float:
        """As a share of the time. With no forecast, the cost stands in, after all that have one."""
        return 2 - 1 / found.expected_speedup if found.expected_speedup else (found.seconds or 0) / (duration_s + 1)

    def is_off_gpu(found: Finding) -> bool:
        """No other change matters while a rank trains on its CPU."""
        return found.kind == "unused_gpu" and found.rank is not None

    findings.sort(key=lambda found: (found.kind != "stalled", not is_off_gpu(found), -gain(found)))
    return [complete(found, ranks, gpu_hour_price) for found in findings]


def _own_findings(rank: RankData, straggler: Finding | None, is_tail_explained: bool) -> list[Finding]:
    found = list(diagnose(rank, waits_for_others=straggler is not None and straggler.rank != rank.rank))
    found += list(_idle_own_gpu(rank, [*found, straggler] if straggler else found))
    return [*found, *_throttling(rank), *_memory_growth(rank), *_stalls(rank, is_tail_explained)]


def _without_others_seconds(rank: RankData, found: list[Finding], own: dict[RankData, list[Finding]]) -> list[Finding]:
    """Ranks in step lose the same seconds. Where another rank has a cause for them, this one only waited."""
    if rank.among_peers is None:
        return found

    def explained_s(findings: list[Finding]) -> float:
        return sum(finding.seconds or 0 for finding in findings if KINDS[finding.kind].names_cause)

    others_s = max(map(explained_s, own.values())) - explained_s(found)
    kept = []
    for each in found:
        if each.kind in ("waiting", "unexplained_idle") and each.seconds and others_s > 0:
            left_s, others_s = each.seconds - others_s, others_s - each.seconds
            if not matters(each.kind, left_s, rank.judged_s):
                continue
            each = replace(each, seconds=left_s, energy_J=times(each.energy_J, left_s / each.seconds))
        kept.append(each)
    return kept


def _merge(same: list[Finding]) -> Finding:
    worst = max(same, key=lambda found: found.seconds or 0)
    others = {found.rank for found in same if found.rank is not None} - {worst.rank}
    evidence = worst.evidence + (f" The same holds for {format_ranks(others)}." if others else "")
    return replace(worst, evidence=evidence, energy_J=total([found.energy_J for found in same]))


def _without_overlap(straggler: Finding, own: list[Finding]) -> tuple[Finding, list[Finding]]:
    """What keeps the slowest rank's GPU idle is what the others wait for. The straggler alone is charged for it."""
    causes = [found for found in own if found.expected_speedup and (found.seconds or 0) >= (straggler.seconds or 0) / 2]
    if (cause := max(causes, key=lambda found: found.seconds or 0, default=None)) is None:
        return straggler, own
    straggler = replace(straggler, advice=cause.advice, location=cause.location, source=cause.source)
    if (cause.expected_speedup or 0) > (straggler.expected_speedup or 0):  # The others' waiting is a lower bound.
        energy_J = times(ratio(straggler.energy_J, straggler.seconds), cause.seconds or 0)
        straggler = replace(
            straggler, seconds=cause.seconds, energy_J=energy_J, expected_speedup=cause.expected_speedup
        )
    evidence = f"{cause.evidence} These seconds overlap with those of the straggler finding, and are counted there."
    uncharged = replace(cause, evidence=evidence, seconds=None, energy_J=None, expected_speedup=None)
    return straggler, [uncharged if found is cause else found for found in own]


def _median(values: Iterable[float]) -> float:
    return float(np.median(list(values)))


def _waiting(rank: RankData, ranks: list[RankData], is_tail_explained: bool) -> Iterator[Finding]:
    """A wait in the start-up is for another rank's start-up, which has its own finding."""
    spans = []
    for stages in rank.stages:
        end_s = stages.tail_start_s if is_tail_explained else stages.call.duration_s
        spans.append(Span(stages.call, min(stages.startup_s or 0.0, end_s), end_s))
    seconds = span_budget(spans, sum(span.seconds for span in spans)).waiting_s or 0.0
    stalled_s = sum(stall.seconds or 0 for stall in _stalls(rank, is_tail_explained))  # That finding has them already.
    if not matters("waiting", seconds - stalled_s, rank.duration_s):
        return
    trace = max(rank.gpus, key=lambda found: found.waiting_s or 0)
    power_W = trace.profile.power.mean_W_of_lowest(trace.waiting_s or 0)
    evidence = (
        f"{whose(rank)} read as busy for {seconds / rank.duration_s:.0%} of the run "
        f"while it drew only {format_number(power_W, 'W')}, about its idle power."
    )
    if stopped := [found.rank for found in ranks if found.has_stopped_early]:
        evidence += f" The recording of {format_ranks(stopped)} stopped before the call ended."
    advice = "Look for a slow or dead rank, or a slow network between the ranks. A GPU spins like this in a collective."
    yield finding("waiting", rank.rank, evidence, advice, seconds, times(power_W, seconds * len(rank.calls[0].gpus)))


def _throttling(rank: RankData) -> Iterator[Finding]:
    """The cost comes from the clock, and is unknown unless the GPU also worked at full speed."""
    for trace in rank.gpus:
        bits, is_working = np.nan_to_num(trace["throttle"]).astype(int), ~(trace["utilization_percent"] <= 10)
        if "default_power_limit_W" not in trace.device:
            bits &= ~int(Throttle.POWER)  # An earlier release set this bit at the default limit too.
        free_MHz = ratio(
            *trace.integral("sm_clock_MHz", (trace["throttle"] == 0) & (trace["utilization_percent"] > 50))
        )
        for reason, (name, advice) in _THROTTLE_ADVICE.items():
            is_held = ((bits & int(reason)) != 0) & is_working
            if not matters("throttled", held_s := float(trace["duration_s"][is_held].sum()), trace.duration_s):
                continue
            evidence = f"{whose(rank)} was slowed by {name} for {held_s / trace.duration_s:.0%} of the run"
            held_MHz = ratio(*trace.integral("sm_clock_MHz", is_held))
            if not (held_MHz and free_MHz):
                evidence += "; it never worked at full speed, so the cost is unknown."
                yield finding("throttled", rank.rank, evidence, advice)
            elif (slowed := 1 - held_MHz / free_MHz) >= MIN_CLOCK_LOSS:
                evidence += f", to {held_MHz:.0f} MHz from {free_MHz:.0f} MHz."
                joules, known_s = trace.integral("power_W", is_held)
                energy_J = slowed * joules if known_s else None
                speedup = speedup_without(slowed * held_s, trace.duration_s)
                yield finding("throttled", rank.rank, evidence, advice, slowed * held_s, energy_J, speedup=speedup)


def _memory_growth(rank: RankData) -> Iterator[Finding]:
    advice = "Look for tensors that outlive their step, such as losses kept without .detach() or .item()."
    host_advice = "Look for lists and caches that grow with each step, in the trainer or its DataLoader workers."
    for stages in rank.stages:
        call, start_s = stages.call, stages.startup_s or 0.0
        for trace in call.gpus:
            if growth := _steady_growth(trace, "memory_used_MiB", start_s):
                evidence = f"{whose(rank)} memory grew steadily, {growth[0]}."
                if capacity_MiB := trace.device.get("memory_total_MiB"):
                    left_s = max(capacity_MiB - float(np.nanmax(trace["memory_used_MiB"])), 0) / growth[1]
                    evidence += f" At that rate it is full in {format_duration(left_s)}, which would end the job."
                yield finding("memory_growth", rank.rank, evidence, advice)
        if growth := _steady_growth(call.host, "host_memory_used_MiB", start_s):
            yield finding(
                "memory_growth", rank.rank, f"Rank {rank.rank}'s host memory grew steadily, {growth[0]}.", host_advice
            )


def _steady_growth(trace: Trace, column: str, start_s: float) -> tuple[str, float] | None:
    """A description and MiB per second. A rise that levels off is an allocator warming up, and not a leak."""
    rows = trace.logged & (trace["elapsed_s"] > start_s) & ~np.isnan(trace[column])
    rows[-1:] = False  # The last interval is cut short, and may repeat the reading before it.
    values, times = trace[column][rows], trace["elapsed_s"][rows]
    if len(values) < _GROWTH_PARTS or times[-1] - times[0] < MIN_JUDGED_S:
        return None
    floors = np.array([part.min() for part in np.array_split(values, _GROWTH_PARTS)])
    growth_MiB = float(floors[-1] - floors[0])
    if growth_MiB < _MIN_GROWTH_MIB[column] or np.diff(floors).min() < growth_MiB / 30:
        return None
    # The last rises must keep pace, to the very end.
    last = np.array_split(values, _GROWTH_PARTS)[-1]
    mean_rise_MiB, last_rise_MiB = growth_MiB / (_GROWTH_PARTS - 1), last[len(last) // 2 :].max() - last.min()
    if np.diff(floors)[-2:].mean() < 0.6 * mean_rise_MiB or (len(last) > 2 and last_rise_MiB < 0.25 * mean_rise_MiB):
        return None
    rate = growth_MiB / float(times[-1] - times[0]) * _GROWTH_PARTS / (_GROWTH_PARTS - 1)
    return f"from {format_number(float(values[0]))} to {format_number(float(values[-1]), 'MiB')}", rate


def _stalls(rank: RankData, is_tail_explained: bool) -> Iterator[Finding]:
    advice = "Check whether another rank died or took another branch; a collective that waits reads as a busy GPU."
    for stages in rank.stages:
        call = stages.call
        for stall in {event["start_s"]: event for event in call.stream.events("stall")}.values():
            if is_tail_explained and stall["start_s"] >= stages.tail_start_s:
                continue
            seconds = stall["seconds"] if stall["ended"] else max(call.duration_s - stall["start_s"], stall["seconds"])
            where = f", at {stall['location']}" if stall["location"] else ""
            evidence = f"Rank {rank.rank} made no step for {format_duration(seconds)} while its GPU was busy{where}."
            energy_J = times(ratio(stall["energy_J"], stall["seconds"]), seconds)
            yield finding("stalled", rank.rank, evidence, advice, seconds, energy_J, stall["stack"])


def _idle_own_gpu(rank: RankData, others: list[Finding]) -> Iterator[Finding]:
    if rank.uses_gpu or rank.has_not_trained:
        return
    for trace in rank.gpus:
        usage = trace.usage(0.0, trace.duration_s)
        if (seen_s := usage.busy_covered_s) >= MIN_JUDGED_S:
            evidence = f"{whose(rank)} ({trace.device['uuid']}) did no work at all."
            advice = "Check that the model and the batches are moved to the GPU."
            rest_s = max(seen_s - sum(found.seconds or 0 for found in others), 0.0)
            energy_J = times(ratio(usage.energy_J, usage.energy_covered_s), rest_s)
            yield finding("unused_gpu", rank.rank, evidence, advice, rest_s, energy_J)


def _unused_gpus(ranks: list[RankData]) -> Iterator[Finding]:
    sightings = [event for rank in ranks for call in rank.calls for event in call.stream.events("visible")]
    taken = {trace.device["uuid"] for rank in ranks for trace in rank.gpus}
    taken |= {event["uuid"] for event in sightings if not event["idle"]}
    unused = {event["uuid"]: event["power_W"] for event in sightings if event["uuid"] not in taken}
    duration_s = max((rank.duration_s for rank in ranks), default=0.0)
    if unused and duration_s >= MIN_JUDGED_S and not all(rank.has_not_trained for rank in ranks):
        names = ", ".join(list(unused)[:4]) + (", ..." if len(unused) > 4 else "")
        evidence = f"{len(unused)} GPU(s) that the job can see stayed idle, and are not in its totals: {names}."
        advice = "Start one rank per GPU, or ask for fewer GPUs."
        energy_J = times(total(list(unused.values())), duration_s)
        yield finding("unused_gpu", None, evidence, advice, duration_s, energy_J)


def _straggler(ranks: list[RankData]) -> Iterator[Finding]:
    """The rank whose GPU waits least is the one that the others wait for."""
    ranks = [each for rank in ranks if (each := rank.among_peers)]
    durations_s = [rank.duration_s for rank in ranks]
    if len(ranks) < 2 or min(durations_s) < (1 - _MAX_DURATION_SPREAD) * max(durations_s):
        return  # Their times cannot be compared.
    if any(rank.has_stopped_early for rank in ranks) or len({len(rank.calls) for rank in ranks}) > 1:
        return
    waited = {rank.rank: _waited_s(rank) for rank in ranks}
    slowest = min(ranks, key=lambda rank: waited[rank.rank][1])
    others = [rank for rank in ranks if rank is not slowest]
    lost_s = _median(waited[rank.rank][0] for rank in others) - waited[slowest.rank][1]
    if matters("straggler", lost_s, slowest.judged_s):
        evidence = (
            f"Rank {slowest.rank} (host {slowest.summary.host}) holds the others up for at least "
            f"{min(lost_s / slowest.judged_s, 1):.0%} of {judged_span(slowest)}: {_why_slower(slowest, others)}."
        )
        energy_J = total([times(rank.idle_power_W, lost_s) for rank in ranks])
        advice = "Even out the work between ranks, or check that rank's data, disk and GPU."
        # Work that is evened out goes to the other ranks. A throttled GPU's lost time goes away.
        speedup = speedup_without(
            lost_s * (1 if any(_throttling(slowest)) else len(others) / len(ranks)), slowest.judged_s
        )
        yield finding("straggler", slowest.rank, evidence, advice, lost_s, energy_J, speedup=speedup)


def _waited_s(rank: RankData) -> tuple[float, float]:
    """For how long a rank's GPU waited for other ranks: at least, and most likely.

    Under NCCL it spins, wherever the host is. Under Gloo it idles while the host waits, in DDP inside backward.
    """
    if rank.summary.idle_s is None:  # With no utilisation, only a collective that blocks the host shows.
        return (rank.summary.collective_s or 0.0,) * 2
    causes, spun_s = (WAITING_FOR_RANKS, BACKWARD), rank.judged_budget.waiting_s or 0.0
    likely_s = sum(found.idle_s for found in rank.judged_lines if found.site.cause in causes)
    return spun_s + rank.least_idle_s(lambda site: site.cause in causes), spun_s + likely_s


def _why_slower(slowest: RankData, others: list[RankData]) -> str:
    if any(_throttling(slowest)) and not all(any(_throttling(rank)) for rank in others[:8]):
        return "its GPU is throttled"
    has_gpus = all(rank.summary.idle_s is not None for rank in (slowest, *others))

    def lost_s(lines: Iterable[LocationTime]) -> float:
        return sum(found.idle_s if has_gpus else found.seconds for found in lines)

    own = grouped(slowest.judged_lines, lambda found: group_key(found.site))
    theirs = [grouped(rank.judged_lines, lambda found: group_key(found.site)) for rank in others[:32]]
    excess_s = {
        key: lost_s(lines) - _median(lost_s(found.get(key, [])) for found in theirs) for key, lines in own.items()
    }
    key = max(excess_s, key=lambda found: excess_s[found], default=None)
    if has_gpus:
        longer_s = slowest.working_s - _median(rank.working_s for rank in others)
        if longer_s > max(excess_s[key] if key else 0, 0):
            return f"its GPU works {format_duration(longer_s)} longer than theirs"
    if key is None or excess_s[key] <= 0:
        return "their GPUs wait while its own does not"
    site = max(own[key], key=lambda found: found.seconds).site
    return f"it spends {format_duration(excess_s[key])} more in {site.cause} ({site.location})"
