"""Which of a job's processes are its ranks, and with which numbers. The others are launchers and helpers."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from itwin_profile.common.arithmetic import grouped
from itwin_profile.identity.facts import Facts
from itwin_profile.recording.events import CALL

_MIN_SHARE_OF_COMMAND = 0.5  # Scripts that ran for less of it only served the programs that we cannot enter.


def number_ranks(processes: Sequence[Facts]) -> dict[Facts, int]:
    """A rank has the number that it gave. A group that trains beside an earlier one gets the next free numbers."""
    inside = [facts for facts in processes if not facts.is_outside]
    outside = [facts for facts in processes if facts.is_outside]
    python_ranks = _python_ranks(inside) or _scripts_that_are_the_command(inside, outside)
    gpus = {uuid for facts in python_ranks for uuid in facts.gpus}
    outside_ranks = [facts for facts in outside if facts.trains or not python_ranks or facts.held_gpus - gpus]

    numbering = _Numbering(processes)
    return {facts: numbering.add(facts) for facts in [*sorted(python_ranks, key=_seniority), *outside_ranks]}


class _Numbering:
    """Gives the ranks of each group a block of consecutive numbers, which no other group has at the time."""

    def __init__(self, processes: Sequence[Facts]) -> None:
        self._world_sizes = {(facts.process, facts.rank.world_size) for facts in processes}
        self._by_number: dict[int, list[Facts]] = defaultdict(list)
        self._by_block: dict[range, list[Facts]] = defaultdict(list)

    def add(self, facts: Facts) -> int:
        blocks = (range(first, first + facts.rank.world_size) for first in itertools.count())
        block = next(block for block in blocks if facts.subject == CALL or self._is_free(block, facts))
        number = block.start + facts.rank.global_rank
        self._by_number[number].append(facts)
        if facts.trains:
            self._by_block[block].append(facts)
        return number

    def _is_free(self, block: range, facts: Facts) -> bool:
        if any(map(facts.overlaps, reversed(self._by_number[block.start + facts.rank.global_rank]))):
            return False
        crossing = (other for other in self._by_block if other.start < block.stop and block.start < other.stop)
        rivals = (rival for other in crossing if other != block for rival in self._by_block[other])
        return not any(facts.overlaps(rival) and not self._joins_later(rival, facts) for rival in rivals)

    def _joins_later(self, rival: Facts, facts: Facts) -> bool:
        """Whether a process that trained alone is one of this group too, as a script that starts its own ranks is."""
        size = facts.rank.world_size
        return rival.rank.world_size != size and (rival.process, size) in self._world_sizes


def _python_ranks(processes: list[Facts]) -> list[Facts]:
    """The processes that train, and those that have a GPU or a rank's variables and launch no ranks."""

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
    """For a job in which nothing has shown that it trains. A script that mostly waits for others is their launcher."""

    def is_mostly(whole: Sequence[Facts], parts: Sequence[Facts]) -> bool:
        whole_s = max((facts.duration_s for facts in whole), default=0.0)
        return sum(facts.duration_s for facts in parts) >= _MIN_SHARE_OF_COMMAND * whole_s

    by_launcher = grouped(scripts, lambda facts: facts.launcher)
    launchers = {
        facts for facts in scripts if facts.process in by_launcher and is_mostly([facts], by_launcher[facts.process])
    }
    with_helpers = {facts.process for facts in scripts if facts not in launchers}
    ranks = [facts for facts in scripts if facts not in launchers and facts.launcher not in with_helpers]
    return ranks if is_mostly(commands, ranks) else []


def _seniority(facts: Facts) -> tuple[float, float]:
    """By when it began to train, so that a number which is in use is not taken away later."""
    if facts.subject == CALL:
        return facts.started_at, facts.started_at
    return facts.training_since or math.inf, facts.started_at
