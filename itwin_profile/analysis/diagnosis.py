"""Why one rank's GPU was idle: a finding for each kind of work that kept it waiting, and one for what is left.

Each line of code belongs to one kind, so no two findings charge the same seconds.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from itwin_profile.analysis.advice import finding, in_yaml, judged_span, speedup_without, whose
from itwin_profile.analysis.idle import LocationTime, rank_causes
from itwin_profile.analysis.kinds import KINDS, matters
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_IMPORTS_S, MIN_STAGE_S, MIN_STAGE_SHARE
from itwin_profile.common.arithmetic import grouped, ratio, times, weighted_mean
from itwin_profile.common.units import format_duration
from itwin_profile.recording.lines import (
    CHECKPOINTING,
    COMPILATION,
    DATA_LOADING,
    GARBAGE_COLLECTION,
    GRADIENT_HOOK,
    START_UP,
    WAITING_FOR_RANKS,
    CodeLocation,
    Sites,
    total_idle_s,
)
from itwin_profile.recording.steps import LoaderFacts

_RECOVERED = 0.94  # of the idle time. Handing batches over, or replaying a graph, takes a little too.
_MIN_OVERLAP = 0.6  # of the host's idle work, which the GPU's must be able to hide
_NOTED_SHARE = 0.3  # of a finding's seconds, from which a further line is named
_FULL_CORES = 0.85
_MAX_ADVISED_WORKERS = 8  # beyond the number of cores, for loading that mostly waits
_LOADER_NAME = re.compile(r"batch|load|fetch|read|data|augment|preprocess|tokeni[sz]e", re.IGNORECASE)
_MAY_WAIT = re.compile(r"\b(float|int|bool|print|isnan|isfinite)\(|\.(to|cuda|numpy|nonzero|any|all)\(")
_KNOWN = (DATA_LOADING, CHECKPOINTING, COMPILATION, GARBAGE_COLLECTION, START_UP)


class _Idleness:
    """A rank's idle time at the lines that match."""

    def __init__(self, rank: RankData, matches: Callable[[CodeLocation], bool], least_s: float = 0.0) -> None:
        self.rank, self.lines = rank, [line for line in rank.judged_lines if matches(line.site)]
        self.least_s = max(rank.least_idle_s(matches), least_s)
        self.seconds = max(sum(line.idle_s for line in self.lines), least_s)
        self.host_s = sum(line.seconds for line in self.lines)

    def matters(self, kind: str) -> bool:
        """An estimate that rests on no reading is no ground for advice."""
        is_proved = self.least_s >= KINDS[kind].min_share / 2 * self.rank.judged_s
        return bool(self.lines) and matters(kind, self.seconds, self.rank.judged_s) and is_proved

    @property
    def worst(self) -> CodeLocation:
        by_site = grouped(self.lines, lambda line: line.site)
        return max(by_site, key=lambda site: sum(line.idle_s + 1e-6 * line.seconds for line in by_site[site]))

    def evidence(self, doing: str) -> str:
        is_estimate = sum(line.estimated_idle_s for line in self.lines) > 0.3 * self.seconds
        share = f"{min(self.seconds / self.rank.judged_s, 1):.0%}"
        if is_estimate:
            share = f"an estimated {share}"
        where = _quote(self.rank, self.worst.location)
        where = (
            f"{self.worst.location}, mostly inside {_quote(self.rank, self.worst.inside)}"
            if self.worst.inside
            else where
        )
        by_line = grouped(self.lines, lambda line: line.site.location)
        others = [
            line for line, own in by_line.items() if sum(line.idle_s for line in own) >= _NOTED_SHARE * self.seconds
        ]
        where += "".join(f", and at {line}" for line in others if line != self.worst.location)
        return f"{whose(self.rank)} sat idle {doing} for {share} of {judged_span(self.rank)} ({where})."

    def finding(self, kind: str, evidence: str, advice: str, gain_s: float | None = None, line: str = "") -> Finding:
        gain_s = min(_RECOVERED * self.seconds, math.inf if gain_s is None else gain_s)
        speedup = speedup_without(gain_s, self.rank.judged_s)
        energy_J, line = (
            times(self.rank.idle_power_W, self.seconds),
            line or self.worst.inside or self.worst.location,
        )
        found = finding(kind, self.rank.rank, evidence, advice, self.seconds, energy_J, speedup=speedup)
        return replace(found, location=line or None, source=self.rank.sources.get(line) or None)


def diagnose(rank: RankData, waits_for_others: bool) -> Iterator[Finding]:
    """With `waits_for_others`, a straggler explains the idle time in the model's code."""
    if (idle_s := rank.judged_budget.idle_s) is None and rank.summary.idle_s is None:
        return
    found = [*_input(rank), *_checkpoints(rank), *_recompiling(rank), *_collections(rank)]
    if rank.uses_gpu:  # Else it is `unused_gpu`.
        found += [*_host(rank), *(() if waits_for_others else _launches(rank))]
        rest_s = (idle_s or 0.0) - sum(each.seconds or 0 for each in found)
        if not waits_for_others and matters("unexplained_idle", rest_s, rank.judged_s):
            found.append(_unexplained(rank, rest_s, {each.location for each in found}))
        found += [*_startup(rank), *_tail(rank)]
    yield from found


def _quote(rank: RankData, location: str) -> str:
    return f"{location}: `{source}`" if (source := rank.sources.get(location)) else location


def _input(rank: RankData) -> Iterator[Finding]:
    # Where the events missed part of the loading, such as the start of workers, they still give a least time.
    timed_s = sum(stages.record.gpu_times.loading_s for stages in rank.judged if stages.record.gpu_times)
    timed_s = min(timed_s, sum(line.idle_s for line in rank.judged_lines))
    if not (idle := _Idleness(rank, lambda site: site.cause == DATA_LOADING, timed_s)).matters("input_bound"):
        return
    evidence, loader = idle.evidence("during data loading"), rank.judged[-1].record.loader
    if loader is None:
        advice = "Load in parallel (DataLoader num_workers, persistent_workers), or preprocess once, ahead of training."
        yield idle.finding("input_bound", evidence, advice)
    elif not loader.workers:
        # The workers can deliver no faster than they share the loading.
        count = _advised_workers(rank, loader, idle.host_s / max(rank.judged_s - idle.seconds, 1e-6))
        advice = f"The DataLoader has no workers. Give it num_workers={count} and persistent_workers=True."
        advice += in_yaml(rank, f"set config.num_workers_dataloader={count}")
        yield idle.finding("input_bound", evidence, advice, rank.judged_s - idle.host_s / count)
    elif not loader.is_persistent and loader.other_wait_s < 0.4 * idle.host_s:
        advice = "The DataLoader starts its workers anew for each epoch. Give it persistent_workers=True."
        yield idle.finding("input_bound", evidence, advice, line=idle.worst.location)
    else:
        yield _slow_workers(idle, evidence, loader)


def _slow_workers(idle: _Idleness, evidence: str, loader: LoaderFacts) -> Finding:
    rank, lines = idle.rank, idle.rank.judged[-1].call.stream.profile.get("worker_lines", {})
    line, line_share = "", 0.0
    if sum(lines.values()) > 0:
        line = max(lines, key=lambda line: lines[line])
        line_share = lines[line] / sum(lines.values())
        evidence += f" The DataLoader's workers spend {line_share:.0%} of their time at {_quote(rank, line)}."
    cheaper = f"Make {'that line' if line else 'the Dataset'} cheaper: do it once ahead of training, or on the GPU."
    if loader.workers >= loader.cores or _cores_in_use(rank) >= _FULL_CORES * loader.cores:
        full = f"The DataLoader has {loader.workers} workers already, and this rank has {loader.cores:g} core(s)."
        return idle.finding("input_bound", evidence, f"{cheaper} {full}", line_share * rank.judged_s, line)
    count = _advised_workers(rank, loader, loader.workers * rank.judged_s / max(rank.judged_s - idle.seconds, 1e-6))
    advice = (
        f"{cheaper} Or raise num_workers from {loader.workers} to {count}, since this rank has {loader.cores:g} cores."
    )
    advice += in_yaml(rank, f"set config.num_workers_dataloader={count}")
    return idle.finding(
        "input_bound", evidence, advice, max(1 - loader.workers / count, line_share) * rank.judged_s, line
    )


def _advised_workers(rank: RankData, loader: LoaderFacts, needed: float) -> int:
    mostly_waits = _cores_in_use(rank) < 0.4 * max(loader.workers, 1)
    most = max(loader.cores, _MAX_ADVISED_WORKERS) if mostly_waits else loader.cores
    return max(min(math.ceil(1.25 * needed) + 1, int(most)), loader.workers + 1)


def _cores_in_use(rank: RankData) -> float:
    means = []
    for span in rank.judged_spans:
        host = span.call.host
        amount, seconds = host.integral("cpu_utilization_percent", np.asarray(host["elapsed_s"] > span.start_s + 1))
        means.append((ratio(amount / 100, seconds), seconds))
    return 1.0 if (cores := weighted_mean(means)) is None else cores


def _checkpoints(rank: RankData) -> Iterator[Finding]:
    if (idle := _Idleness(rank, lambda site: site.cause == CHECKPOINTING)).matters("checkpoint_bound"):
        advice = "Save less often, to a faster disk, or in the background (torch.distributed.checkpoint.async_save)."
        advice += in_yaml(rank, "raise checkpoint_every")
        yield idle.finding("checkpoint_bound", idle.evidence("during checkpointing"), advice)


def _recompiling(rank: RankData) -> Iterator[Finding]:
    if rank.has_steady_state and (idle := _Idleness(rank, lambda site: site.cause == COMPILATION)).matters(
        "recompiling"
    ):
        advice = (
            "Keep shapes and Python arguments the same from step to step, or compile with dynamic=True. "
            "TORCH_LOGS=recompiles shows what changes."
        )
        yield idle.finding("recompiling", idle.evidence("while the model was compiled again"), advice)


def _collections(rank: RankData) -> Iterator[Finding]:
    if (idle := _Idleness(rank, lambda site: site.cause == GARBAGE_COLLECTION)).matters("gc_pauses"):
        is_asked_for = "gc.collect" in rank.sources.get(idle.worst.location, "")
        advice = "Call gc.collect() less often. " if is_asked_for else ""
        advice += "Call gc.freeze() once the data and the model are built, so that collections pass them over."
        yield idle.finding("gc_pauses", idle.evidence("during Python's garbage collection"), advice)


def _host(rank: RankData) -> Iterator[Finding]:
    waits = [spent for spent in rank.judged_lines if _is_wait(rank, spent)]
    others = {spent.site for spent in rank.judged_lines if spent.site.activity == "host"} - {
        spent.site for spent in waits
    }
    if not (idle := _Idleness(rank, lambda site: site in others and site.cause not in _KNOWN)).matters("host_bound"):
        return
    worst, waited_s = idle.worst, sum(spent.seconds for spent in waits)
    evidence = idle.evidence("during logging" if worst.cause == "logging" else f"while the host ran {worst.cause}")
    if worst.cause == "logging":
        yield idle.finding("host_bound", evidence, "Log less often, or from a background thread.")
    elif worst.cause == GRADIENT_HOOK:
        advice = "Make that hook cheaper, or run it less often. The backward pass launches nothing while it runs."
        yield idle.finding("host_bound", evidence, advice)
    elif not worst.has_known_cause and _LOADER_NAME.search(worst.cause):
        advice = "Prepare the next batch while the GPU works: in a DataLoader with workers, or on a background thread."
        yield idle.finding("host_bound", evidence, advice)
    elif rank.has_steady_state and (line := _explicit_wait(rank, waits)) and waited_s >= _MIN_OVERLAP * idle.seconds:
        evidence = f"The host waits for the GPU at {_quote(rank, line)}, so their work cannot overlap. {evidence}"
        advice = (
            "Do not wait there in every step. Keep the value on the GPU with .detach(), read it every 50 steps, "
            "and copy batches with non_blocking=True."
        )
        yield idle.finding("sync_bound", evidence, advice, waited_s, line)
    else:
        advice = (
            "Make that code faster, run it less often, or move it to a background thread or a DataLoader's workers."
        )
        yield idle.finding("host_bound", evidence, advice)


def _is_wait(rank: RankData, line: LocationTime) -> bool:
    """A known wait for the GPU, or a line that may be one and at which the GPU was nearly always busy."""
    may_wait = line.site.activity == "host" and _MAY_WAIT.search(rank.sources.get(line.site.location, ""))
    return line.site.activity == "gpu_wait" or bool(may_wait and line.idle_s < 0.25 * line.seconds)


def _explicit_wait(rank: RankData, waits: list[LocationTime]) -> str | None:
    """The longest wait, if its line shows what asks for it."""
    location = max(waits, key=lambda line: line.seconds).site.location if waits else ""
    source = rank.sources.get(location, "")
    return location if _MAY_WAIT.search(source) or re.search(r"\.(item|cpu|tolist|synchronize)\(", source) else None


def _launches(rank: RankData) -> Iterator[Finding]:
    if (idle := _Idleness(rank, lambda site: site.activity == "compute")).matters("launch_bound"):
        evidence = idle.evidence("inside the forward pass, the backward pass and the optimiser")
        advice = (
            "The host launches kernels more slowly than the GPU runs them. Use a larger batch, "
            'torch.compile(mode="reduce-overhead") or CUDA graphs, and a fused optimiser.'
        )
        advice += in_yaml(rank, "raise config.batch_size", "set config.compile=reduce-overhead")
        yield idle.finding("launch_bound", evidence, advice)


def _unexplained(rank: RankData, seconds: float, named: set[str | None]) -> Finding:
    lines = (line for line in rank.judged_lines if line.site.activity != "gpu_wait" and line.site.location not in named)
    suspects = rank_causes(lines, rank.judged_s, idle_only=False)[:3]
    evidence = (
        f"{whose(rank)} sat idle for {seconds / rank.judged_s:.0%} of {judged_span(rank)}, and no one cause is proved."
    )
    advice = "Measure the job from inside, with idle_causes on, to see where the training thread is meanwhile."
    if suspects:
        listed = ", ".join(f"{line.cause} ({_quote(rank, line.location)})" for line in suspects)
        evidence += f" The training thread spent most time in {listed}."
        advice = "Try those lines one at a time, or trace some steps with torch.profiler."
    return finding("unexplained_idle", rank.rank, evidence, advice, seconds, times(rank.idle_power_W, seconds))


def _startup(rank: RankData) -> Iterator[Finding]:
    """Every job imports its libraries, so that alone must take very long. A wait for other ranks is no cause."""
    sites = rank.startup_sites
    if rank.startup_s is None or total_idle_s(sites) < MIN_STAGE_SHARE * rank.duration_s:
        return
    blamed = {site: totals for site, totals in sites.items() if site.cause not in (START_UP, WAITING_FOR_RANKS)}
    if total_idle_s(blamed) < MIN_STAGE_S:
        blamed = {site: totals for site, totals in sites.items() if site.cause != WAITING_FOR_RANKS}
        if total_idle_s(blamed) < MIN_IMPORTS_S:
            return
    advice = {
        COMPILATION: "Keep the compiler's cache between jobs: set TORCHINDUCTOR_CACHE_DIR to a lasting folder.",
        START_UP: "Install the environment on a local disk or in an image, where imports are fast.",
    }.get(
        _longest(blamed).cause, "Do that work once, ahead of the job or on a machine with no GPU, and load its result."
    )
    yield _stage_finding(rank, "slow_startup", "before the first step", sites, blamed, advice)


def has_slow_tail(rank: RankData) -> bool:
    """Whether its GPU's idle time after the last step earns a finding."""
    return total_idle_s(rank.stages[-1].tail_sites) >= max(MIN_STAGE_S, MIN_STAGE_SHARE * rank.duration_s)


def _tail(rank: RankData) -> Iterator[Finding]:
    if has_slow_tail(rank):
        sites = rank.stages[-1].tail_sites
        kind = {CHECKPOINTING: "checkpoint_bound", DATA_LOADING: "input_bound"}.get(_longest(sites).cause, "host_bound")
        advice = "Speed that work up, or do it after the job has given its GPUs back."
        yield _stage_finding(rank, kind, "after the last step", sites, sites, advice)


def _stage_finding(rank: RankData, kind: str, when: str, sites: Sites, blamed: Sites, advice: str) -> Finding:
    seconds, site = total_idle_s(sites), _longest(blamed)
    line = site.inside or site.location
    evidence = (
        f"{whose(rank)} sat idle for {format_duration(seconds)} {when}, which is {seconds / rank.duration_s:.0%} "
        f"of the run, mostly in {'imports' if site.cause == START_UP else site.cause} ({_quote(rank, line)})."
    )
    found = finding(kind, rank.rank, evidence, advice, seconds, times(rank.idle_power_W, seconds))
    return replace(found, location=line, source=rank.sources.get(line) or None)


def _longest(sites: Sites) -> CodeLocation:
    return max(sites, key=lambda site: sites[site].idle_s + sites[site].mixed_idle_s)
