"""A job's attempts, its missing ranks and its outcome."""

import math
from collections.abc import Mapping, Sequence

from itwin_profile.common.arithmetic import grouped
from itwin_profile.identity.facts import Facts

# A killed process's stream ends when its sampler notices, which may be after its successor began.
_DEATH_NOTICED_S = 1.5


def split_into_attempts(numbers: Mapping[Facts, int]) -> list[list[Facts]]:
    """A new attempt begins when, after a failure, a new process takes a rank's place or the job changes its size."""
    attempts: list[list[Facts]] = []
    latest: dict[int, Facts] = {}  # of the attempt in hand, by rank
    unreturned: list[Facts] = []
    for facts in sorted(numbers, key=lambda facts: facts.started_at):
        earlier = latest.get(numbers[facts])
        is_replacement = earlier is not None and earlier.process != facts.process
        is_newcomer = earlier is None and any(other.rank.world_size != facts.rank.world_size for other in unreturned)
        follows_failure = any(_has_failed_before(other, facts, earlier) for other in unreturned)
        if not attempts or ((is_replacement or is_newcomer) and follows_failure):
            attempts.append([])
            latest, unreturned = {}, []
        attempts[-1].append(facts)
        latest[numbers[facts]] = facts
        if facts.outcome != "returned":
            unreturned.append(facts)
    return attempts


def _has_failed_before(other: Facts, facts: Facts, predecessor: Facts | None) -> bool:
    """A process on another machine may count as live for a while after its death, until another takes its place."""
    if other.is_live and other is not predecessor:
        return False
    return other.ended_at < facts.started_at + _DEATH_NOTICED_S


def find_missing_ranks(attempt: Sequence[Facts]) -> list[int]:
    """The ranks that have fewer calls than the world sizes of another rank's calls ask for."""
    world_sizes: dict[int, tuple[int, ...]] = {}  # of each call, by the rank that its process gave
    for rank, own in grouped(attempt, lambda facts: facts.rank.global_rank).items():
        # A call that failed and was made again may not have reached every rank.
        calls = [facts for facts in own[:-1] if facts.trains and facts.outcome == "returned"] + own[-1:]
        world_sizes[rank] = tuple(facts.rank.world_size for facts in calls)
    accounts = set(world_sizes.values())  # Most ranks give the same one.

    def expected_calls(rank: int) -> int:
        return max(sum(size > rank for size in sizes) for sizes in accounts)

    largest = max((max(sizes) for sizes in accounts), default=0)
    return [rank for rank in range(largest) if len(world_sizes.get(rank, ())) < expected_calls(rank)]


def find_survivors(ranks: Sequence[Facts], commands: Sequence[Facts], processes: Sequence[Facts]) -> list[Facts]:
    """What the commands have left in the background: for each rank, the outermost process that waited for it."""
    ended_at = max((command.ended_at for command in commands), default=-math.inf)
    by_process: dict[object, Facts] = {facts.process: facts for facts in processes}

    def outermost(facts: Facts) -> Facts:
        launcher = by_process.get(facts.launcher)
        has_waited = launcher and launcher.started_at < facts.started_at and launcher.ended_at > facts.ended_at
        return outermost(launcher) if launcher and has_waited else facts

    return [facts for facts in map(outermost, ranks) if _has_outlived(facts, ended_at)]


def judge_outcome(commands: Sequence[Facts], others: Sequence[Facts]) -> str:
    """The commands' end decides. `others` are what has outlived them, or the ranks where there is no command.

    One failure makes a launcher kill the other ranks, and a killed command makes its ranks fail.
    """
    of_commands = {facts.command_outcome or facts.outcome for facts in commands}
    for outcomes in (of_commands, {facts.outcome for facts in others}):
        for outcome in ("raised", "killed"):
            if outcome in outcomes:
                return outcome
    return "returned"


def _has_outlived(facts: Facts, ended_at: float) -> bool:
    return facts.ended_at > ended_at + (_DEATH_NOTICED_S if facts.outcome == "killed" else 0.0)
