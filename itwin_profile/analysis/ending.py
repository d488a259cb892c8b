"""One verdict on why a job died or hangs. Each kind needs its evidence; docs/endings.md lists it."""

from dataclasses import replace

from itwin_profile.analysis import ending_words as words
from itwin_profile.analysis.hangs import describe_hang, describe_progress, find_culprits, group_stacks
from itwin_profile.analysis.lost_work import last_checkpoint, lost_gpu_hours
from itwin_profile.analysis.results import Ending
from itwin_profile.analysis.stops import Evidence, Stop, final_stillness, first_stops, reported_signal
from itwin_profile.common.units import format_duration, format_ranks
from itwin_profile.identity.job import Job
from itwin_profile.recording import endings
from itwin_profile.recording.endings import Stillness
from itwin_profile.timeline.calls import Call

_MAX_GROUPS = 8
_MAY_END_A_HANG = (endings.SIGNAL, endings.UNKNOWN, endings.INTERRUPTED)
_BAD_OUTCOMES = ("raised", "killed")


def find_ending(job: Job, calls: list[Call]) -> Ending | None:
    """None while the job runs, or if it has succeeded."""
    if job.outcome not in ("raised", "killed"):
        return None
    attempt = _LastAttempt(job, calls)
    ending = attempt.ending()
    # A save that fills the disk or raises has left no checkpoint.
    is_cut_short = ending.kind in (endings.DISK_FULL, endings.EXCEPTION)
    checkpoint = last_checkpoint(attempt.calls, attempt.last_step if is_cut_short else None)
    hours = lost_gpu_hours(attempt.calls, checkpoint)
    return replace(ending, lost_gpu_hours=hours, loss=words.loss(hours, checkpoint))


def find_live_hang(job: Job, calls: list[Call]) -> Ending | None:
    """What a sampler has announced, and has not taken back."""
    attempt = _LastAttempt(job, calls)
    stalls = (call.stream.last("stall") for call in attempt.ranks.values() if call.stream.outcome is None)
    if job.outcome is None and any(stall and not stall["ended"] for stall in stalls) and attempt.still:
        return attempt.hang(None)
    return None


class _LastAttempt:
    def __init__(self, job: Job, calls: list[Call]) -> None:
        self._job = job
        since = min((facts.started_at for facts in job.last_attempt), default=0.0)
        self.calls = [call for call in calls if job.facts_of(call.stream) in job.last_attempt]
        self.ranks = {call.rank or 0: call for call in self.calls}
        self._outcomes = {rank: job.outcome_of(call.stream) for rank, call in self.ranks.items()}
        self._stops = [Stop.of(call) for rank, call in self.ranks.items() if self._outcomes[rank] in _BAD_OUTCOMES]
        others = [call for call in calls if call.rank is None and call.end >= since]
        self._launchers = [Stop.of(call) for call in others if job.outcome_of(call.stream) in _BAD_OUTCOMES]
        self._start = min((call.start for call in (self.calls if job.restarts else calls)), default=0.0)
        self.last_step = max((call.progress.steps for call in self.ranks.values()), default=0)
        self._has_peers = len(self.ranks) + len(job.missing_ranks) > 1
        self.still = {
            rank: still
            for rank, call in self.ranks.items()
            if self._outcomes[rank] != "returned" and (still := final_stillness(call))
        }

    def ending(self) -> Ending:
        if not (self._stops or self._launchers):
            return Ending(endings.UNKNOWN, "Its command ended with an error.", words.advice(endings.UNKNOWN))
        suspects = first_stops(self._stops or self._launchers, self._launchers)
        first = suspects[0]
        everyone = [*self._stops, *self._launchers]
        reason = next(filter(None, (stop.death.get("scheduler_reason") for stop in everyone)), None)
        has_own_cause = first.evidence == Evidence.OWN and first.kind not in _MAY_END_A_HANG
        if not has_own_cause and self._has_hung(needs_limit=bool(reason) or first.kind == endings.INTERRUPTED):
            return self.hang(first)
        if first.evidence < Evidence.OWN and reason:
            return self._from_stop(first, reason, is_cause=False)
        if absent := self._absent_from_collective():
            return self._timed_out(absent)
        if first.evidence == Evidence.PEERS_ERROR:
            return self._from_peers_error(first)
        is_for_all = first.evidence == Evidence.GROUPS_SIGNAL or any(each.signal for each in self._launchers)
        is_cause = len(suspects) == 1 and (first.evidence == Evidence.OWN or not is_for_all)
        if not is_cause and self._has_peers and (first.is_silent or self._job.missing_ranks):
            first = next((each for each in self._launchers if each.signal and not first.signal), first)
        return self._from_stop(first, first.kind, is_cause)

    def hang(self, first: Stop | None) -> Ending:
        gone = self._gone(self.still)
        culprits = find_culprits(self.still, gone) if self._has_peers else list(self.still)
        shown = self.still.get(culprits[0]) if culprits else None
        groups = group_stacks(self.still)
        if not culprits and len(groups) == 1:
            shown = next(iter(self.still.values()))
        seconds = min(self.ranks[rank].duration_s - still.start_s for rank, still in self.still.items())
        when = describe_progress(self.still).capitalize()
        sentences = [
            f"{when}, nothing {'moved' if first else 'has moved'} for {format_duration(seconds)}.",
            describe_hang(self.still, gone, len(self.ranks) + len(self._job.missing_ranks)),
            words.end_of_hang(first) if first else "",
        ]
        return Ending(
            endings.HANG,
            " ".join(filter(None, sentences)),
            words.hang_advice(shown, self._has_peers, has_left=bool(gone and culprits)),
            rank=culprits[0] if culprits else None,
            location=shown.location if shown else None,
            source=shown.source if shown else None,
            signal=first.signal if first else None,
            last_step=self.ranks[culprits[0]].progress.steps if culprits else self.last_step,
            groups=groups[:_MAX_GROUPS],
        )

    def _has_hung(self, needs_limit: bool) -> bool:
        """A time limit or Ctrl-C may come in any pause, so that takes one that is past its limit."""
        if not self.still or self.still.keys() | self._gone(self.still) != self.ranks.keys():
            return False
        if any(rank not in self.still and outcome != "returned" for rank, outcome in self._outcomes.items()):
            return False  # That rank's death is the cause.
        lasted = ((self.ranks[rank].duration_s - still.start_s, still.limit_s) for rank, still in self.still.items())
        return not needs_limit or all(seconds >= limit_s for seconds, limit_s in lasted)

    def _gone(self, still: dict[int, Stillness]) -> set[int]:
        return {rank for rank, outcome in self._outcomes.items() if outcome is not None and rank not in still}

    def _absent_from_collective(self) -> Stop | None:
        """The one rank that was elsewhere when the first of the others gave up waiting for it."""
        first = min(self._stops, key=lambda stop: stop.at, default=None)
        if first is None or not (first.evidence == Evidence.PEERS_ERROR and first.failure.get("is_timeout")):
            return None
        others = [stop for stop in self._stops if stop.evidence != Evidence.PEERS_ERROR]
        absent = [stop for stop in others if stop.line[0] != first.line[0] and not stop.failure]
        return absent[0] if len(absent) == 1 and len(self._stops) == len(self.ranks) else None

    def _timed_out(self, absent: Stop) -> Ending:
        ending = self._from_stop(absent, endings.HANG, is_cause=True)
        message = f"A collective timed out, since rank {ending.rank} never reached it. It was{words.place(absent)}."
        return replace(ending, message=message, advice=words.hang_advice(None, has_peers=True, has_left=False))

    def _from_peers_error(self, first: Stop) -> Ending:
        ending = self._from_stop(first, endings.EXCEPTION, is_cause=False)
        left = [rank for rank, call in self.ranks.items() if self._outcomes[rank] == "returned" and call.end < first.at]
        if not (left or self._job.missing_ranks):
            message = f"{ending.message} That is an error of communication, and we cannot tell which rank caused it."
            return replace(ending, message=message, advice=words.NETWORK_ADVICE)
        cause = (
            f"{format_ranks(left).capitalize()} ended while the others still needed it."
            if left
            else f"There is no recording from {format_ranks(self._job.missing_ranks)}, so look there first."
        )
        advice = words.hang_advice(None, has_peers=True, has_left=True) if left else words.NETWORK_ADVICE
        return replace(ending, rank=next(iter(left), None), message=f"{cause} {ending.message}", advice=advice)

    def _from_stop(self, stop: Stop, kind: str, is_cause: bool) -> Ending:
        signal = stop.signal or (None if stop.failure else reported_signal(stop, self._launchers))
        kind = endings.SIGNAL if signal and kind == endings.UNKNOWN else kind
        is_rank = stop.call.rank is not None
        is_named = is_rank and self._has_peers and (is_cause or stop.evidence == Evidence.PEERS_ERROR)
        who = f"rank {stop.call.rank}" if is_named else "it" if is_rank else "its command"
        steps = stop.call.progress.steps if is_rank else self.last_step
        when = f"After {format_duration(max(stop.at - self._start, 0))}"
        if steps:
            when += " and 1 step" if steps == 1 else f" and {steps:,} steps"
        what, advice = words.explain(stop, kind, signal, list(self.ranks.values()))
        location, source = stop.line if is_rank or stop.failure else (None, None)
        return Ending(
            kind,
            " ".join(filter(None, [f"{when}, {who} {what}", self._others(stop) if is_cause else ""])),
            advice,
            rank=stop.call.rank if is_cause or not self._has_peers else None,
            location=location,
            source=source,
            signal=signal,
            last_step=steps,
            is_failure=self._job.outcome == "raised" and not signal,
        )

    def _others(self, cause: Stop) -> str:
        others = [stop for stop in self._stops if stop is not cause]
        alike = [stop for stop in others if cause.failure and (stop.kind, stop.line) == (cause.kind, cause.line)]
        if alike := [stop for stop in alike if stop.evidence == Evidence.OWN]:
            return f"The same then happened to {format_ranks(stop.call.rank or 0 for stop in alike)}."
        return f"After it, {format_ranks(stop.call.rank or 0 for stop in others)} stopped too." if others else ""
