"""What is left to do for a job after a process has stopped measuring it."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_CHECK_PERIOD_S = 0.2


class PendingJob(NamedTuple):
    """The part of a job that one process has to finalize."""

    folder: Path
    ranks: frozenset[int]  # whose folders have its streams
    tracking_uri: str | None  # as the process knows it; None for a job that is only recorded
    timeout_s: float
    unended: dict[tuple[int, str], str]  # by rank and stream: the outcome of each call whose end is not recorded
    prints_result: bool = False
    is_below_command: bool = False
    loggers: Sequence[bytes] = ()  # pickled: those that take the job's totals

    def merged_with(self, earlier: "PendingJob") -> "PendingJob":
        return self._replace(
            ranks=self.ranks | earlier.ranks,
            tracking_uri=self.tracking_uri or earlier.tracking_uri,
            unended={**earlier.unended, **self.unended},
            prints_result=self.prints_result or earlier.prints_result,
        )


class Plan(NamedTuple):
    """What the facts on disk make of a pending job."""

    tracking_uri: str | None
    reason_to_only_record: str | None
    has_last_word: bool  # False while the command above still runs, which then totals the job and prints its result


def plan(job: PendingJob) -> Plan:
    """A rank that ends before rank 0 has chosen a run waits for that."""
    from itwin_profile.delivery.neighbours import streams_to_consult
    from itwin_profile.identity.job import Job
    from itwin_profile.identity.runs import destination, is_destination_settled

    while True:
        streams = [stream for stream in streams_to_consult(job.folder, job.ranks) if stream.start.kind == "measurement"]
        whole = Job.of(streams)
        has_last_word = not (job.is_below_command and any(command.is_live for command in whole.commands))
        own = [stream for stream in streams if stream.global_rank in job.ranks and whole.rank_of(stream) is not None]
        if job.tracking_uri is None or (streams and not own):
            return Plan(None, None, has_last_word)
        process = whole.facts_of(own[-1]) if own else None
        if process is None or not (process.tracker_event or {}).get("is_default"):
            return Plan(job.tracking_uri, None, has_last_word)
        if is_destination_settled(whole, process):
            break
        if not has_last_word:
            return Plan(None, None, has_last_word)
        time.sleep(_CHECK_PERIOD_S)

    target = destination(whole, process, job.tracking_uri)
    assert target is not None
    reason = target.reason_to_only_record(own[-1].start.settings, process.rank)
    return Plan(None if reason else target.tracking_uri, reason, has_last_word)
