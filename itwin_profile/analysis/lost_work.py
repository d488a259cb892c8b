"""The GPU-hours that a job lost by dying, or did twice after a restart: all that followed its last checkpoint."""

import math
from typing import NamedTuple

from itwin_profile.identity.job import Job
from itwin_profile.recording.lines import CHECKPOINTING
from itwin_profile.recording.tallies import PROGRESS
from itwin_profile.timeline import gpus as timeline
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Span


class Checkpoint(NamedTuple):
    """A save that we saw."""

    unix_time: float
    steps: int


def last_checkpoint(calls: list[Call], before_step: int | None = None) -> Checkpoint | None:
    """A call of `torch.save`, or else a stack sample in any library's save. One before the first step holds no work."""
    saves = [
        Checkpoint(call.start + event["elapsed_s"], event["steps"])
        for call in calls
        for event in call.stream.events("checkpoint")
    ]
    limit = math.inf if before_step is None else before_step
    saves = saves or [save for call in calls for save in _sampled_saves(call)]
    return max((save for save in saves if 0 < save.steps < limit), default=None)


def lost_gpu_hours(calls: list[Call], checkpoint: Checkpoint | None) -> float:
    since = checkpoint.unix_time if checkpoint else -math.inf
    spans = [Span(call, max(since - call.start, 0.0), call.duration_s) for call in calls if call.end > since]
    return timeline.usage(spans).gpu_s / 3600


def repeated_gpu_hours(job: Job, calls: list[Call]) -> float | None:
    """None with no restart, or where no attempt before one showed a checkpoint."""
    hours = []
    for attempt in map(set, job.attempts[:-1]):
        own = [call for call in calls if job.facts_of(call.stream) in attempt]
        if checkpoint := last_checkpoint(own):
            hours.append(lost_gpu_hours(own, checkpoint))
    return sum(hours) if hours else None


def _sampled_saves(call: Call) -> list[Checkpoint]:
    if not (sites := [site for site in call.tallies.lines() if site.cause == CHECKPOINTING]):
        return []
    times_s = call.tallies.line_times(sites, 0.0, math.inf)[0]
    steps = call.tallies.totals_at((PROGRESS,), times_s)[:, 0]
    return [Checkpoint(call.start + at, round(count)) for at, count in zip(times_s, steps, strict=True)]
