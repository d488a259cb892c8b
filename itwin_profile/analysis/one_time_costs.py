"""The findings about what a job pays once: its start-up, a warm-up, and the work after its last step."""

from collections.abc import Iterator

from itwin_profile.analysis.advice import at_line, finding, quote, whose
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_IMPORTS_S, MIN_STAGE_S, MIN_STAGE_SHARE
from itwin_profile.common.arithmetic import times
from itwin_profile.common.units import format_duration
from itwin_profile.recording.lines import (
    CHECKPOINTING,
    COMPILATION,
    DATA_LOADING,
    GARBAGE_COLLECTION,
    START_UP,
    WAITING_FOR_OTHERS,
    WAITING_FOR_RANKS,
    CodeLocation,
    Sites,
    total_idle_s,
)

AVOID_RECOMPILING = (
    "Keep shapes and Python arguments the same from step to step, for instance by padding to a few sizes. "
    "With torch, TORCH_LOGS=recompiles shows what changes, and `torch.compile(..., dynamic=True)` may avoid it."
)
_DO_IT_AHEAD = "Do that work once, ahead of the job or on a machine with no GPU, and load its result."
_STARTUP_ADVICE = {
    COMPILATION: "Keep the compiler's cache between jobs: set TORCHINDUCTOR_CACHE_DIR to a lasting folder.",
    START_UP: "Install the environment on a local disk or in an image, where imports are fast.",
}
_WAITS = (WAITING_FOR_RANKS, WAITING_FOR_OTHERS)


def one_time_costs(rank: RankData) -> list[Finding]:
    return [*_startup(rank), *_warm_up(rank), *_tail(rank)]


def has_slow_tail(rank: RankData) -> bool:
    """Whether its GPU's idle time after the last step earns a finding."""
    return _is_long(rank, _without(rank.stages[-1].tail_sites, WAITING_FOR_OTHERS))


def _startup(rank: RankData) -> Iterator[Finding]:
    """Every job imports its libraries, so that alone must take very long. A wait for others is no cause."""
    sites = rank.startup_sites
    if rank.has_not_trained or total_idle_s(sites) < MIN_STAGE_SHARE * rank.duration_s:
        return
    blamed = _without(sites, START_UP, *_WAITS)
    if total_idle_s(blamed) < MIN_STAGE_S:
        blamed = _without(sites, *_WAITS)
        if total_idle_s(blamed) < MIN_IMPORTS_S:
            return
    blamed = _without(blamed, GARBAGE_COLLECTION) or blamed  # Collections are part of building things.
    when = "before its first work" if rank.startup_s is None else "before the first step"
    advice = _STARTUP_ADVICE.get(_longest(blamed).cause, _DO_IT_AHEAD)
    yield _stage_finding(rank, "slow_startup", when, sites, blamed, advice)


def _warm_up(rank: RankData) -> Iterator[Finding]:
    for stages in rank.stages:
        if stages.warm_up is None:
            continue
        start, end = stages.warm_up
        if _is_long(rank, sites := _without(stages.call.tallies.lines(start.at, end.at), *_WAITS)):
            is_compiling = _longest(sites).cause == COMPILATION
            kind, advice = ("recompiling", AVOID_RECOMPILING) if is_compiling else ("slow_startup", _DO_IT_AHEAD)
            yield _stage_finding(rank, kind, f"in its first {end.steps:,} steps, and not since", sites, sites, advice)


def _tail(rank: RankData) -> Iterator[Finding]:
    if has_slow_tail(rank) and rank.has_ended_well:  # Else the ending tells of that time.
        sites = _without(rank.stages[-1].tail_sites, WAITING_FOR_OTHERS)
        kind = {CHECKPOINTING: "checkpoint_bound", DATA_LOADING: "input_bound"}.get(_longest(sites).cause, "host_bound")
        advice = "Speed that work up, or do it after the job has given its GPUs back."
        yield _stage_finding(rank, kind, "after the last step", sites, sites, advice)


def _is_long(rank: RankData, sites: Sites) -> bool:
    return total_idle_s(sites) >= max(MIN_STAGE_S, MIN_STAGE_SHARE * rank.duration_s)


def _without(sites: Sites, *causes: str) -> Sites:
    return {site: totals for site, totals in sites.items() if site.cause not in causes}


def _stage_finding(rank: RankData, kind: str, when: str, sites: Sites, blamed: Sites, advice: str) -> Finding:
    seconds, site = total_idle_s(sites), _longest(blamed)
    line = site.inside or site.location
    evidence = (
        f"{whose(rank)} sat idle for {format_duration(seconds)} {when}, which is {seconds / rank.duration_s:.0%} "
        f"of the run, mostly in {'imports' if site.cause == START_UP else site.cause} ({quote(rank, line)})."
    )
    found = finding(kind, rank.rank, evidence, advice, seconds, times(rank.idle_power_W, seconds))
    return at_line(found, rank, line)


def _longest(sites: Sites) -> CodeLocation:
    return max(sites, key=lambda site: sites[site].idle_s + sites[site].mixed_idle_s)
