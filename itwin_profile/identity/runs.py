"""A job's MLflow runs: the spans of those that the script opened, and where each rank's samples go.

1. A run that is given, or is active as the call starts, gets the call.
2. A run that the script opens later gets its own span. If it is the only one, it is also the job run.
3. Else the job run is one of our own.

A point cannot be taken back, so no run of the script's gets a point from outside its span. The rest are tags.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from itwin_profile.identity.facts import Facts
from itwin_profile.identity.job import Job
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.events import COMMAND, TRAINING_THREAD, Event

# How long a script may take to open its run before the live charts go to one of ours. It decides no figure.
MAX_WAIT_FOR_RUN_S = 30.0


@dataclass(eq=False)
class RunSpan:
    """A time in which a process had one run open. Its times count from the start of that process's stream."""

    process: Facts
    opened: Event
    end_s: float | None = None  # None while it is open, or if its process was killed
    is_nested: bool = False  # whether it is a part of another run
    is_concurrent: bool = False  # whether another thread had a run of its own open meanwhile

    @property
    def run_id(self) -> str:
        return str(self.opened["run_id"])

    @property
    def start_s(self) -> float:
        return float(self.opened["elapsed_s"])

    @property
    def last_s(self) -> float:
        """Its end, or else how far its process has come."""
        return max(self.process.duration_s, self.start_s) if self.end_s is None else self.end_s

    def holds(self, other: "RunSpan") -> bool:
        start_s = other.process.started_at + other.start_s - self.process.started_at
        return self.start_s <= start_s and (self.end_s is None or start_s < self.end_s)


def run_spans(process: Facts) -> list[RunSpan]:
    spans: list[RunSpan] = []
    still_open: dict[str, RunSpan] = {}
    for event in process.run_events:
        if not event["is_open"]:
            if span := still_open.pop(event["run_id"], None):
                span.end_s = event["elapsed_s"]
            continue
        span = RunSpan(process, event)
        for other in still_open.values():
            if other.opened["thread"] in (event["thread"], TRAINING_THREAD):
                span.is_nested = True
            else:
                span.is_concurrent = other.is_concurrent = True
        spans.append(span)
        still_open[span.run_id] = span
    return spans


def outermost_spans(job: Job) -> list[RunSpan]:
    """Of several ranks, only rank 0's runs are the job's. A run of the command's holds those of its children."""
    spans = [span for facts in job.processes if facts.rank.global_rank == 0 for span in run_spans(facts)]
    spans = [span for span in spans if not span.is_nested]
    commands = [span for span in spans if span.process.subject == COMMAND]
    return [span for span in spans if span.process.subject == COMMAND or not any(run.holds(span) for run in commands)]


def sole_run_id(job: Job) -> str | None:
    run_ids = {span.run_id for span in outermost_spans(job)}
    return run_ids.pop() if len(run_ids) == 1 else None


def is_alone(job: Job, process: Facts) -> bool:
    """Whether a process is a rank that trains by itself, so that its runs need no other's samples."""
    return process in job.numbers and process.rank.world_size == 1


def destination(job: Job, process: Facts, own_uri: str | None = None) -> MLflowTarget | None:
    """Where a rank's samples go, as far as the facts tell now. `own_uri` may have the tracker's credentials."""
    target = _recorded_target([process], own_uri)
    if target is None or not target.is_default:
        return target
    if process.rank.global_rank > 0:
        leads = [facts for facts in job.processes if facts.rank.global_rank == 0]
        leads_target = _recorded_target(list(filter(process.overlaps, leads)) or leads, own_uri)
        target = leads_target.for_all_ranks() if leads_target else target
    spans = outermost_spans(job)
    if not target.is_default or not spans:
        return target

    return _among_scripts_runs(target, spans, job, process, own_uri)


def _among_scripts_runs(
    default: MLflowTarget, spans: list[RunSpan], job: Job, process: Facts, own_uri: str | None
) -> MLflowTarget:
    """Beside several runs, a new job run. Else the script's only run, or a worker run below that."""
    first = spans[0].opened
    tracker = MLflowTarget.from_json({"tracking_uri": first["tracking_uri"]}, own_uri)
    target = replace(default, tracking_uri=tracker.tracking_uri, experiment_id=first.get("experiment_id"))
    if any(span.run_id != first["run_id"] for span in spans):
        return replace(target, needs_new_run=True, former_run_id=first["run_id"])
    if len(job.numbers) == 1 and is_alone(job, process) and _spans_all_training(process, spans):
        return replace(target, run_id=first["run_id"], has_own_span=True)
    return replace(target, parent_run_id=first["run_id"])


def is_destination_settled(job: Job, process: Facts) -> bool:
    """Whether to stop waiting for the script to open a run, or to choose its tracker."""
    event = process.tracker_event
    if event and not event.get("is_default"):
        return True
    leads = [facts for facts in job.numbers if facts.rank.global_rank == 0]
    live_leads = [facts for facts in leads if facts.is_live]
    if process.rank.global_rank > 0 and leads and not live_leads:
        return True
    # A rank that sees no rank 0 may be ahead of it, or on another disk. It then waits as long as rank 0 would.
    lead = live_leads[-1] if process.rank.global_rank > 0 and live_leads else process
    has_waited = not lead.is_live or lead.duration_s > MAX_WAIT_FOR_RUN_S
    return has_waited or lead.first_step_at is not None or bool(outermost_spans(job))


def _recorded_target(processes: Iterable[Facts], own_uri: str | None) -> MLflowTarget | None:
    events = [facts.tracker_event for facts in processes if facts.tracker_event]
    return MLflowTarget.from_json(events[-1], own_uri) if events else None


def _spans_all_training(process: Facts, spans: list[RunSpan]) -> bool:
    """Then the run has the curves already, and a worker run would only repeat them."""
    if any(span.process is not process for span in spans):
        return False
    opened_at = process.started_at + spans[0].start_s
    was_first = spans[0].start_s <= MAX_WAIT_FOR_RUN_S and opened_at <= (process.first_step_at or opened_at)
    return was_first and process.duration_s - spans[-1].last_s <= MAX_WAIT_FOR_RUN_S
