"""`Job`: all the measured processes of one job, each with its part in it."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from itwin_profile.identity.attempts import find_missing_ranks, find_survivors, judge_outcome, split_into_attempts
from itwin_profile.identity.facts import Facts
from itwin_profile.identity.ranks import number_ranks
from itwin_profile.recording.events import COMMAND
from itwin_profile.recording.reader import Stream


class Job:
    """Ranks and attempts are labels, worked out anew from the facts. No stream is moved or changed for them."""

    def __init__(self, processes: Mapping[object, Facts]) -> None:
        """`processes` are by the `identity` of their streams."""
        self._by_stream = processes
        self.processes = sorted(processes.values(), key=lambda facts: facts.started_at)
        self.numbers = number_ranks(self.processes)

    @classmethod
    def of(cls, streams: Iterable[Stream]) -> "Job":
        return cls({stream.identity: Facts.of(stream) for stream in streams if stream.start.kind == "measurement"})

    def facts_of(self, stream: Stream) -> Facts:
        return self._by_stream[stream.identity]

    def rank_of(self, stream: Stream) -> int | None:
        """None for a launcher or a helper. A trainer's own log stays with the rank that it gave."""
        if stream.start.kind != "measurement":
            return stream.global_rank
        return self.numbers.get(self.facts_of(stream))

    def outcome_of(self, stream: Stream) -> str | None:
        """That of one process. Where we could not see its status, it is taken to be the job's."""
        facts = self.facts_of(stream)
        is_to_blame = facts.has_unseen_status and facts in self.last_attempt and self.outcome == "raised"
        return "raised" if is_to_blame else facts.outcome

    @cached_property
    def gpus(self) -> set[str]:
        """The UUIDs of the job's GPUs. A launcher also measures others, in case a rank turns out to use them."""
        of_ranks = {uuid for facts in self.numbers for uuid in facts.gpus}
        return of_ranks.union(*(facts.held_gpus for facts in self.processes))

    @cached_property
    def attempts(self) -> list[list[Facts]]:
        return split_into_attempts(self.numbers)

    @property
    def restarts(self) -> int:
        return max(len(self.attempts) - 1, 0)

    @cached_property
    def last_attempt(self) -> set[Facts]:
        return set(self.attempts[-1]) if self.attempts else set()

    @cached_property
    def last_calls(self) -> list[Facts]:
        """Each rank's last call in the last attempt."""
        return list({self.numbers[facts]: facts for attempt in self.attempts[-1:] for facts in attempt}.values())

    @cached_property
    def commands(self) -> list[Facts]:
        """What `run` was given for the last attempt: once for each node or rank on which it was started."""
        since = min((facts.started_at for facts in self.last_attempt), default=0.0)
        commands = [facts for facts in self.processes if facts.subject == COMMAND or facts.command_outcome]
        latest = {facts.process: facts for facts in commands if facts.is_live or facts.ended_at >= since}
        return list(latest.values())

    @cached_property
    def missing_ranks(self) -> list[int]:
        return find_missing_ranks(self.attempts[-1]) if self.attempts else []

    @property
    def is_running(self) -> bool:
        return any(facts.is_live for facts in (*self.last_attempt, *self.commands, *self._answering))

    @property
    def has_unseen_status(self) -> bool:
        """Whether it counts as a success only because nothing has told how a process ended."""
        return self.outcome == "returned" and any(facts.has_unseen_status for facts in self._answering)

    @cached_property
    def _answering(self) -> list[Facts]:
        """The processes whose end counts beside that of the commands."""
        has_returned = {facts.command_outcome or facts.outcome for facts in self.commands} <= {"returned"}
        return find_survivors(self.last_calls, self.commands, self.processes) if has_returned else self.last_calls

    @cached_property
    def outcome(self) -> str | None:
        """returned, raised or killed. While the job runs it is None, unless a rank has raised."""
        if not self.processes:
            return None
        outcome = judge_outcome(self.commands, self._answering)
        return None if self.is_running and outcome != "raised" else outcome
