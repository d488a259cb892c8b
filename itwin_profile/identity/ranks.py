"""Which of a job's processes are its ranks, and with which numbers. The others are launchers and helpers."""

import math
from collections import defaultdict
from collections.abc import Sequence

from itwin_profile.identity.facts import Facts
from itwin_profile.recording.events import CALL

_MIN_SHARE_OF_COMMAND = 0.5  # Scripts that ran for less of it only served the programs that we cannot enter.


def number_ranks(processes: Sequence[Facts]) -> dict[Facts, int]:
    """A rank has the number that it gave. Where another had that at the time, it gets the next free one."""
    inside = [facts for facts in processes if not facts.is_outside]
    outside = [facts for facts in processes if facts.is_outside]
    ranks = _python_ranks(inside) or _scripts_that_are_the_command(inside, outside)
    gpus = {uuid for facts in ranks for uuid in facts.gpus}
    others = [facts for facts in outside if facts.trains or not ranks or facts.held_gpus - gpus]

    numbers: dict[Facts, int] = {}
    holders: dict[int, list[Facts]] = defaultdict(list)
    for facts in [*sorted(ranks, key=_seniority), *others]:
        number = facts.rank.global_rank
        while facts.subject != CALL and any(map(facts.overlaps, reversed(holders[number]))):
            number += facts.rank.world_size
        numbers[facts] = number
        holders[number].append(facts)
    return numbers


def _python_ranks(processes: list[Facts]) -> list[Facts]:
    """Those that train; those that have a GPU or a rank's variables, and launch no ranks; and their earlier selves."""

    def is_rank(facts: Facts) -> bool:
        if facts.trains:
            return True
        return (bool(facts.held_gpus) or facts.rank.world_size > 1) and not _is_launcher(facts, processes)

    # A script that starts its own ranks, as Lightning does, has been rank 0 all along.
    places = {(facts.process, facts.rank.global_rank) for facts in processes if is_rank(facts)}
    return [facts for facts in processes if (facts.process, facts.rank.global_rank) in places]


def _is_launcher(facts: Facts, processes: list[Facts]) -> bool:
    return any(other.rank.world_size > facts.rank.world_size and other.overlaps(facts) for other in processes)


def _scripts_that_are_the_command(scripts: list[Facts], commands: list[Facts]) -> list[Facts]:
    """For a job in which nothing has shown that it trains."""
    command_s = max((facts.duration_s for facts in commands), default=0.0)
    return scripts if sum(facts.duration_s for facts in scripts) >= _MIN_SHARE_OF_COMMAND * command_s else []


def _seniority(facts: Facts) -> tuple[float, float]:
    """By when it began to train, so that a number which is in use is not taken away later."""
    if facts.subject == CALL:
        return facts.started_at, facts.started_at
    return facts.training_since or math.inf, facts.started_at
