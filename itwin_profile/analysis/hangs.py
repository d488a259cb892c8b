"""One verdict on a hang across ranks: which rank the others wait for. The sampler asks too, so it needs no NumPy."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from itwin_profile.common.arithmetic import grouped
from itwin_profile.common.units import format_ranks
from itwin_profile.recording.endings import Collectives, Stillness
from itwin_profile.recording.lines import OTHER_THREAD

_MAX_NAMED_GROUPS = 3
_CAUSES = {OTHER_THREAD: "on a thread that training waits for"}


@dataclass(frozen=True)
class StackGroup:
    """Ranks that stand at the same place."""

    ranks: list[int]
    location: str | None
    source: str | None
    stack: list[str]
    waits_for_ranks: bool
    other_stacks: list[list[str]]  # of the first rank's other threads


def find_culprits(ranks: Mapping[int, Stillness], gone: Collection[int] = ()) -> list[int]:
    """Empty where we cannot tell. `gone` are ranks that have ended while the others wait."""
    counts = {rank: still.collectives for rank, still in ranks.items() if still.collectives}
    waiting = {rank for rank, still in ranks.items() if still.waits_for_ranks}
    waiting |= {rank for rank, own in counts.items() if _has_pending(own)}
    if not waiting:
        return list(ranks) if len(ranks) == 1 else []
    return sorted(gone) or sorted(ranks.keys() - waiting) or culprits_by_collectives(counts)


def culprits_by_collectives(ranks: Mapping[int, Collectives]) -> list[int]:
    """Those that never reached what the others wait in, or else those that cannot finish what a peer has finished."""
    absent = [rank for rank, own in ranks.items() if not _has_pending(own)]
    if absent:
        return sorted(absent) if len(absent) < len(ranks) else []
    stuck = set()
    for group in {
        group for own in ranks.values() for group in own if not group.removeprefix("nccl ").startswith("own")
    }:
        members = {rank: own[group] for rank, own in ranks.items() if group in own}
        most_completed = max(completed for _, completed in members.values())
        # Else the group sends from rank to rank, and each member has a count of its own.
        if most_completed <= min(enqueued for enqueued, _ in members.values()):
            stuck |= {rank for rank, (_, completed) in members.items() if completed < most_completed}
    return sorted(stuck)


def group_stacks(ranks: Mapping[int, Stillness]) -> list[StackGroup]:
    """Those that do not wait come first, and then the smaller groups."""

    def place(rank: int) -> tuple[object, ...]:
        still = ranks[rank]
        return still.waits_for_ranks, still.location, *(frame.rpartition("/")[2] for frame in still.stack)

    groups = []
    for same in grouped(sorted(ranks), place).values():
        first = ranks[same[0]]
        groups.append(
            StackGroup(
                same, first.location, first.source, blamed_stack(first), first.waits_for_ranks, first.other_stacks
            )
        )
    return sorted(groups, key=lambda group: (group.waits_for_ranks, len(group.ranks)))


def blamed_stack(still: Stillness) -> list[str]:
    """The training thread's, and then that of the thread for which it waits, if the line is there."""

    def has_line(stack: list[str]) -> bool:
        return any(f"{still.location} in " in frame for frame in stack)

    awaited = [] if has_line(still.stack) else next(filter(has_line, still.other_stacks), [])
    return [*still.stack, "which waits for this thread:", *awaited] if awaited else still.stack


def describe_hang(ranks: Mapping[int, Stillness], gone: Collection[int], world_size: int) -> str:
    culprits = find_culprits(ranks, gone)
    if world_size == 1:
        return f"Training came to a halt{_place(next(iter(ranks.values())))}."
    sentences = []
    if gone and culprits:
        sentences.append(f"{format_ranks(gone).capitalize()} ended while the others still needed it.")
    elif culprits:
        sentences.append(f"The cause is {format_ranks(culprits)}{_place(ranks[culprits[0]])}.")
    else:
        sentences.append("We cannot tell which rank is the cause.")
    others = group_stacks({rank: still for rank, still in ranks.items() if rank not in culprits})
    for group in others[:_MAX_NAMED_GROUPS]:
        doing = (
            "Waiting for it" if culprits else "Waiting for other ranks" if group.waits_for_ranks else "Standing still"
        )
        sentences.append(f"{doing}: {format_ranks(group.ranks)}{_place(ranks[group.ranks[0]])}.")
    return " ".join(sentences)


def describe_progress(ranks: Mapping[int, Stillness]) -> str:
    """A trainer whose lock is held could not tell its last steps."""
    if steps := max(still.last_step for still in ranks.values()):
        return f"after step {steps:,}"
    return "early on" if any(still.holds_lock for still in ranks.values()) else "before its first step"


def _place(still: Stillness) -> str:
    where = f" at {still.location}" if still.location else ""
    where += f": `{still.source}`" if still.source else ""
    notes = [
        "in a DataLoader's worker"
        if still.location in still.worker_lines
        else _CAUSES.get(still.cause or "", still.cause),
        "native code holds the interpreter lock" if still.holds_lock else None,
        still.gpu and f"GPU {still.gpu}",
    ]
    return where + (f" ({'; '.join(filter(None, notes))})" if any(notes) else "")


def _has_pending(own: Collectives) -> bool:
    return any(enqueued > completed for enqueued, completed in own.values())
