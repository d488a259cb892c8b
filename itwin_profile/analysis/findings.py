"""What is worth changing: each finding with its evidence, its cost, and what to try."""

from collections.abc import Iterator
from dataclasses import replace

from itwin_profile.analysis.advice import complete, finding, whose
from itwin_profile.analysis.diagnosis import diagnose
from itwin_profile.analysis.memory import memory_growth
from itwin_profile.analysis.one_time_costs import has_slow_tail
from itwin_profile.analysis.ranks import RankData, span_budget
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.slowing import slowing_down
from itwin_profile.analysis.stragglers import find_straggler
from itwin_profile.analysis.thresholds import MIN_JUDGED_S
from itwin_profile.analysis.throttling import throttling
from itwin_profile.common.arithmetic import grouped, ratio, times, total
from itwin_profile.common.kinds import KINDS, matters
from itwin_profile.common.units import format_duration, format_number, format_ranks
from itwin_profile.timeline.gpus import Span


def find(ranks: list[RankData], sees_whole_job: bool, gpu_hour_price: float | None = None) -> list[Finding]:
    """The most urgent first. Findings with the same advice are merged, and the worst rank speaks for all."""
    straggler = find_straggler(ranks)
    # What follows the last step is told by one rank's own finding, or by the job's ending.
    is_tail_explained = any(has_slow_tail(rank) or not rank.has_ended_well for rank in ranks)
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
    throttled = list(throttling(rank))
    slowing = [] if throttled else list(slowing_down(rank))
    # What a growing line costs by now is only a symptom.
    found = [each for each in found if not (slowing and each.location and each.location == slowing[0].location)]
    return [*found, *throttled, *slowing, *memory_growth(rank), *_stalls(rank, is_tail_explained)]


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


def _waiting(rank: RankData, ranks: list[RankData], is_tail_explained: bool) -> Iterator[Finding]:
    """A wait in the start-up is for another rank's start-up, which has its own finding."""
    spans = []
    for stages in rank.stages:
        end_s = stages.tail_start_s if is_tail_explained else stages.call.duration_s
        spans.append(Span(stages.call, min(stages.startup_s or 0.0, end_s), end_s))
    seconds = span_budget(spans, sum(span.seconds for span in spans)).waiting_s or 0.0
    # That finding has them already.
    stalled_s = sum(stall.seconds or 0 for each in ranks for stall in _stalls(each, is_tail_explained))
    if not matters("waiting", seconds - stalled_s, rank.duration_s):
        return
    trace = max(rank.gpus, key=lambda found: found.waiting_s or 0)
    power_W = trace.profile.power.mean_W_of_lowest(trace.waiting_s or 0)
    evidence = f"{whose(rank)} read as busy for {seconds / rank.duration_s:.0%} of the run while it "
    if trace.peer_waiting is None:
        evidence += f"drew only {format_number(power_W, 'W')}, about its idle power."
    else:
        evidence += "did less work than the other ranks' GPUs."
    if stopped := [found.rank for found in ranks if found.has_stopped_early]:
        evidence += f" The recording of {format_ranks(stopped)} stopped before the call ended."
    advice = "Look for a slow or dead rank, or a slow network between the ranks. A GPU spins like this in a collective."
    if trace.stream.start.rank.world_size == 1 and len(ranks) == 1:
        advice = "Its kernels are very light, or they spin: we cannot tell which. torch.profiler shows what they are."
    yield finding("waiting", rank.rank, evidence, advice, seconds, times(power_W, seconds * len(rank.calls[0].gpus)))


def _stalls(rank: RankData, is_tail_explained: bool) -> Iterator[Finding]:
    """Standstills from which the job has recovered. One that lasts is its `hang`, or its `ending`."""
    advice = "Look at what that line waits for, and give it a timeout."
    for stages in rank.stages:
        call = stages.call
        for stall in {event["start_s"]: event for event in call.stream.events("stall")}.values():
            is_told = call.stream.last("still") and not stall["ended"]
            if is_told or (is_tail_explained and rank.has_ended_well and stall["start_s"] >= stages.tail_start_s):
                continue
            seconds = stall["seconds"] if stall["ended"] else max(call.duration_s - stall["start_s"], stall["seconds"])
            culprit, where = stall.get("rank", rank.rank), f", at {stall['location']}" if stall["location"] else ""
            who = "The job" if culprit is None else f"Rank {culprit}"
            evidence = f"{who} made no step for {format_duration(seconds)}{where}."
            energy_J = times(ratio(stall["energy_J"], stall["seconds"]), seconds)
            found = finding("stalled", culprit, evidence, advice, seconds, energy_J, stall["stack"])
            yield replace(found, location=stall["location"], source=stall.get("source"))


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
