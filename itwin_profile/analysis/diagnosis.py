"""Why one rank's GPU was idle: a finding for each kind of work that kept it waiting, and one for what is left.

Each line of code belongs to one kind, so no two findings charge the same seconds.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from itwin_profile.analysis.advice import finding, in_yaml, judged_span, quote, whose
from itwin_profile.analysis.idle import LocationTime, rank_causes
from itwin_profile.analysis.idleness import Idleness
from itwin_profile.analysis.loading import copy_bound, input_bound
from itwin_profile.analysis.one_time_costs import AVOID_RECOMPILING, one_time_costs
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.common.arithmetic import times
from itwin_profile.common.kinds import matters
from itwin_profile.recording.lines import (
    CHECKPOINTING,
    COMPILATION,
    COPY_FROM_GPU,
    DATA_LOADING,
    DATA_PARALLEL,
    GARBAGE_COLLECTION,
    GRADIENT_HOOK,
    LOGGING,
    OTHER_THREAD,
    START_UP,
    WAITING_FOR_OTHERS,
)

_MIN_OVERLAP = 0.75  # of the host's idle work, which the GPU's must be able to hide
_MAX_IDLE_SHARE_OF_WAIT = 0.25
_MAX_MEMORY_TO_DOUBLE = 0.45  # of the GPU's memory, up to which a batch of twice the size fits
_MIN_LAUNCHING_SHARE = 0.75  # of the time, which the host must spend on the GPUs if these are to be what holds it up
_ONE_GPU_AT_A_TIME = (0.75, 1.15)  # the sum of the GPUs' busy shares
_LOADER_NAME = re.compile(r"batch|load|fetch|read|data|augment|preprocess|tokeni[sz]e", re.IGNORECASE)
_MAY_WAIT = re.compile(r"\b(float|int|bool|print|isnan|isfinite)\(|\.(to|cuda|numpy|tolist|nonzero|any|all)\(")
# A wait can be put off only if nothing needs its value. These are values that a loop only reports.
_ONLY_REPORTS = re.compile(r"loss|acc|metric|correct|norm|log|print|synchronize\(|\.(to|cuda)\(", re.IGNORECASE)
_KNOWN = (DATA_LOADING, CHECKPOINTING, COMPILATION, GARBAGE_COLLECTION, START_UP)
_HOST_ADVICE = {
    LOGGING: "Log less often, or from a background thread.",
    GRADIENT_HOOK: "Make that hook cheaper, or run it less often. The backward pass launches nothing while it runs.",
    OTHER_THREAD: "Make that line faster, or share its work among more workers. Training waits for its thread.",
}


def diagnose(rank: RankData, waits_for_others: bool) -> Iterator[Finding]:
    """With `waits_for_others`, a straggler explains the idle time in the model's code."""
    if (idle_s := rank.judged_budget.idle_s) is None and rank.summary.idle_s is None:
        return
    if turns := list(_taking_turns(rank)):
        yield from (*turns, *one_time_costs(rank))
        return
    found = [*input_bound(rank), *_checkpoints(rank), *_recompiling(rank), *_collections(rank)]
    if rank.uses_gpu:  # Else it is `unused_gpu`.
        found += copy_bound(rank)
        found += _host(rank, has_copies=any(each.kind == "copy_bound" for each in found))
        found += () if waits_for_others else _launches(rank)
        rest_s = (idle_s or 0.0) - sum(each.seconds or 0 for each in found)
        if not waits_for_others and matters("unexplained_idle", rest_s, rank.judged_s):
            found.append(_unexplained(rank, rest_s, {each.location for each in found}))
        found += one_time_costs(rank)
    yield from found


def _taking_turns(rank: RankData) -> Iterator[Finding]:
    """The host keeps its GPUs fed, and yet only one of them works at a time."""
    span = max(rank.judged_spans, key=lambda span: span.seconds)
    percents = [trace.usage(span.start_s, span.end_s).busy_percent or 0.0 for trace in span.call.gpus]
    working = [percent for percent in percents if percent > 0]
    launching_s = sum(
        line.seconds for line in rank.judged_lines if line.site.activity in ("compute", "copy", "gpu_wait")
    )
    idle_s = rank.judged_budget.idle_s or 0.0
    if len(working) < 2 or not _ONE_GPU_AT_A_TIME[0] <= sum(working) / 100 <= _ONE_GPU_AT_A_TIME[1]:
        return
    if launching_s < _MIN_LAUNCHING_SHARE * rank.judged_s or rank.has_called(DATA_PARALLEL):
        return
    if matters("taking_turns", idle_s, rank.judged_s):
        listed = ", ".join(f"{percent:.0f}%" for percent in working)
        evidence = f"One process's GPUs were busy for {listed} of {judged_span(rank)}: about one at a time."
        advice = (
            "A model that is split by layers runs on one GPU after the other. If it fits on one, give each GPU a copy "
            "of its own (DDP). Else shard it with FSDP, or feed it micro-batches with torch.distributed.pipelining."
        )
        yield finding("taking_turns", rank.rank, evidence, advice, idle_s, times(rank.idle_power_W, idle_s))


def _checkpoints(rank: RankData) -> Iterator[Finding]:
    if (idle := Idleness(rank, lambda site: site.cause == CHECKPOINTING)).matters("checkpoint_bound"):
        advice = (
            "Save to a faster disk, or in the background (torch.distributed.checkpoint.async_save). "
            "Saving less often works too, but a crash then loses more work."
        )
        advice += in_yaml(rank, "raise checkpoint_every")
        yield idle.finding("checkpoint_bound", idle.evidence("during checkpointing"), advice)


def _recompiling(rank: RankData) -> Iterator[Finding]:
    if (idle := Idleness(rank, lambda site: site.cause == COMPILATION)).matters("recompiling") and not idle.came_once:
        yield idle.finding("recompiling", idle.evidence("while the model was compiled again"), AVOID_RECOMPILING)


def _collections(rank: RankData) -> Iterator[Finding]:
    if (idle := Idleness(rank, lambda site: site.cause == GARBAGE_COLLECTION)).matters("gc_pauses"):
        is_asked_for = "gc.collect" in rank.sources.get(idle.worst.location, "")
        advice = "Call gc.collect() less often. " if is_asked_for else ""
        advice += "Call `gc.freeze()` once the data and the model are built, so that collections pass them over."
        found = idle.finding("gc_pauses", idle.evidence("during Python's garbage collection"), advice)
        yield replace(found, edit="gc.freeze()")


def _host(rank: RankData, has_copies: bool) -> Iterator[Finding]:
    """A line that should wait for the GPU, and at which that is idle, works on the host: it has no tensor there."""
    waits = [line for line in rank.judged_lines if _is_wait(rank, line)]
    activities = ("host",) if has_copies else ("host", "gpu_wait")
    others = {line.site for line in rank.judged_lines if line.site.activity in activities} - {
        line.site for line in waits
    }
    if not (idle := Idleness(rank, lambda site: site in others and site.cause not in _KNOWN)).matters("host_bound"):
        return
    cause = idle.worst.cause
    evidence = idle.evidence(f"during {cause}" if cause in (LOGGING, OTHER_THREAD) else f"while the host ran {cause}")
    if cause in _HOST_ADVICE:
        yield idle.finding("host_bound", evidence, _HOST_ADVICE[cause])
    elif not idle.worst.has_known_cause and _LOADER_NAME.search(cause):
        advice = "Prepare the next batch while the GPU works: on a background thread, or in a DataLoader with workers."
        yield idle.finding("host_bound", evidence, f"{advice} What uses the GPU must stay in the training loop.")
    elif line := _needless_wait(idle, waits):
        evidence = f"The host waits for the GPU at {quote(rank, line)}, so their work cannot overlap. {evidence}"
        advice = (
            "Do not wait there in every step. Keep the value on the GPU with .detach(), read it every 50 steps, "
            "and copy batches from pinned memory with non_blocking=True."
        )
        yield idle.finding("sync_bound", evidence, advice, sum(line.seconds for line in waits), line)
    else:
        advice = (
            "Make that line faster, or run it less often. "
            "If it uses no GPU and training does not need its result, a background thread can run it."
        )
        yield idle.finding("host_bound", evidence, advice)


def _is_wait(rank: RankData, line: LocationTime) -> bool:
    """A known wait for the GPU, or a line that may be one and at which the GPU was nearly always busy."""
    may_wait = line.site.activity == "host" and _MAY_WAIT.search(rank.sources.get(line.site.location, ""))
    return line.is_wait or bool(may_wait and line.idle_s < _MAX_IDLE_SHARE_OF_WAIT * line.seconds)


def _needless_wait(idle: Idleness, waits: list[LocationTime]) -> str | None:
    """The longest wait, if without it each step's kernels would hide the host's work."""
    rank = idle.rank
    if not rank.has_steady_state or idle.came_once or sum(line.seconds for line in waits) < _MIN_OVERLAP * idle.seconds:
        return None
    # Work between the cycles, such as a rollout, is longer than any queue of kernels.
    between_s = sum(step.seconds for stages in rank.judged for step in stages.cycle_ends[1:])
    needs_values = any(line.site.cause == COPY_FROM_GPU for line in rank.judged_lines)
    if between_s >= idle.seconds / 2 or needs_values or idle.worst.activity != "host":
        return None
    location = max(waits, key=lambda line: line.seconds).site.location
    source = rank.sources.get(location, "")
    is_explicit = _MAY_WAIT.search(source) or re.search(r"\.(item|synchronize)\(", source)
    return location if is_explicit and _ONLY_REPORTS.search(source) else None


def _launches(rank: RankData) -> Iterator[Finding]:
    if not (idle := Idleness(rank, lambda site: site.activity == "compute")).matters("launch_bound"):
        return
    evidence = idle.evidence("inside the forward pass, the backward pass and the optimiser")
    advice = (
        "The host launches kernels more slowly than the GPU runs them. "
        'Use `torch.compile(model, mode="reduce-overhead")` or CUDA graphs, and a fused optimiser.'
    )
    changes = ["set config.compile=reduce-overhead"]
    if (share := rank.peak_memory_share) is not None and share <= _MAX_MEMORY_TO_DOUBLE:
        advice += f" A larger batch would fit, since {share:.0%} of the memory is used, but it changes the results."
        changes.append("raise config.batch_size")
    yield idle.finding("launch_bound", evidence, advice + in_yaml(rank, *changes))


def _unexplained(rank: RankData, seconds: float, named: set[str | None]) -> Finding:
    lines = (line for line in rank.judged_lines if not line.is_wait and line.site.location not in named)
    suspects = rank_causes(lines, rank.judged_s, idle_only=False)[:3]
    evidence = (
        f"{whose(rank)} sat idle for {seconds / rank.judged_s:.0%} of {judged_span(rank)}, and no one cause is proved."
    )
    advice = "Measure the job from inside, with idle_causes on, to see where the training thread is meanwhile."
    if suspects:
        listed = ", ".join(f"{line.cause} ({quote(rank, line.location)})" for line in suspects)
        evidence += f" The training thread spent most time in {listed}."
        advice = "Try those lines one at a time, or trace some steps with torch.profiler."
        if suspects[0].cause == WAITING_FOR_OTHERS:
            advice = "We cannot see the work that it waits for. Profile that thread or process, as with py-spy."
    return finding("unexplained_idle", rank.rank, evidence, advice, seconds, times(rank.idle_power_W, seconds))
