"""The finding that ranks wait for the slowest: always the same one, or whichever has the largest batch."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from itwin_profile.analysis.advice import at_line, finding, judged_span, quote, speedup_without
from itwin_profile.analysis.idle import LocationTime, group_key
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.throttling import throttling
from itwin_profile.common.arithmetic import grouped, times, total
from itwin_profile.common.kinds import matters
from itwin_profile.common.units import format_duration
from itwin_profile.recording.lines import BACKWARD, WAITING_FOR_RANKS

_MAX_DURATION_SPREAD = 0.1
_MAX_COMPARED_RANKS = 32
_MIN_OWN_WORK_SHARE = 0.4  # of the lost time, at lines that no other rank runs


def find_straggler(ranks: list[RankData]) -> Finding | None:
    """The rank whose GPU waits least is the one that the others wait for."""
    ranks = [each for rank in ranks if (each := rank.among_peers)]
    durations_s = [rank.duration_s for rank in ranks]
    if len(ranks) < 2 or min(durations_s) < (1 - _MAX_DURATION_SPREAD) * max(durations_s):
        return None  # Their times cannot be compared.
    if any(rank.has_stopped_early for rank in ranks) or len({len(rank.calls) for rank in ranks}) > 1:
        return None
    waited = {rank.rank: _waited_s(rank) for rank in ranks}
    slowest = min(ranks, key=lambda rank: waited[rank.rank][1])
    others = [rank for rank in ranks if rank is not slowest]
    lost_s = _median(waited[rank.rank][0] for rank in others) - waited[slowest.rank][1]
    if _has_uneven_batches(ranks) and lost_s < 2 * waited[slowest.rank][1]:
        return _uneven_batches(ranks)
    return _slowest_rank(slowest, others, lost_s) if matters("straggler", lost_s, slowest.judged_s) else None


def _slowest_rank(slowest: RankData, others: list[RankData], lost_s: float) -> Finding:
    line = _own_work(slowest, others, lost_s)
    why = f"it alone runs {quote(slowest, line)}" if line else _why_slower(slowest, others)
    evidence = (
        f"Rank {slowest.rank} (host {slowest.summary.host}) holds the others up for at least "
        f"{min(lost_s / slowest.judged_s, 1):.0%} of {judged_span(slowest)}: {why}."
    )
    advice = "Even out the work between ranks, or check that rank's data, disk and GPU."
    if line:
        advice = "Shard that work over all ranks, as a DistributedSampler does for an evaluation, or run it less often."
    energy_J = total([times(rank.idle_power_W, lost_s) for rank in (slowest, *others)])
    # Work that is evened out goes to the other ranks. A throttled GPU's lost time goes away.
    gain_s = lost_s if any(throttling(slowest)) else lost_s * len(others) / (len(others) + 1)
    speedup = speedup_without(gain_s, slowest.judged_s)
    return at_line(
        finding("straggler", slowest.rank, evidence, advice, lost_s, energy_J, speedup=speedup), slowest, line
    )


def _has_uneven_batches(ranks: list[RankData]) -> bool:
    return any(trace.peer_waiting and trace.peer_waiting.is_by_step_sizes for rank in ranks for trace in rank.gpus)


def _uneven_batches(ranks: list[RankData]) -> Finding | None:
    lost_s, judged_s = float(np.mean([rank.judged_budget.waiting_s or 0.0 for rank in ranks])), ranks[0].judged_s
    if not matters("straggler", lost_s, judged_s):
        return None
    evidence = (
        f"The ranks wait for each other for {lost_s / judged_s:.0%} of {judged_span(ranks[0])}. The slowest changes "
        "from step to step: each step lasts as long as the largest of the ranks' batches takes."
    )
    advice = (
        "Give the ranks batches of one size in each step: group the samples by length, or pack them to a fixed number "
        "of tokens. That changes the order of the samples, and so the results a little."
    )
    energy_J = total([times(rank.idle_power_W, lost_s) for rank in ranks])
    found = finding("straggler", None, evidence, advice, lost_s, energy_J, speedup=speedup_without(lost_s, judged_s))
    return replace(found, changes_results=True)


def _own_work(slowest: RankData, others: list[RankData], lost_s: float) -> str | None:
    """The longest of the lines that only this rank runs, if those explain the others' wait."""
    shared = {line.site.location for rank in others[:_MAX_COMPARED_RANKS] for line in rank.judged_lines}
    # Host work has a finding of its own. In each step, a slow rank may only be waiting for its GPU at another line.
    own = [line for line in slowest.judged_lines if line.site.location not in shared and line.site.activity != "host"]
    if (
        not any(stages.cycle_ends for stages in slowest.judged)
        or sum(line.seconds for line in own) < _MIN_OWN_WORK_SHARE * lost_s
    ):
        return None
    return max(own, key=lambda line: line.seconds).site.location


def _median(values: Iterable[float]) -> float:
    return float(np.median(list(values)))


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
    if any(throttling(slowest)) and not all(any(throttling(rank)) for rank in others[:8]):
        return "its GPU is throttled"
    has_gpus = all(rank.summary.idle_s is not None for rank in (slowest, *others))

    def lost_s(lines: Iterable[LocationTime]) -> float:
        return sum(found.idle_s if has_gpus else found.seconds for found in lines)

    own = grouped(slowest.judged_lines, lambda found: group_key(found.site))
    theirs = [grouped(rank.judged_lines, lambda found: group_key(found.site)) for rank in others[:_MAX_COMPARED_RANKS]]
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
