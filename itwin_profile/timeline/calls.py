"""`Call`: one measurement stream, loaded into arrays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from itwin_profile.identity.job import Job
from itwin_profile.recording import format_1
from itwin_profile.recording.reader import Recording, Stream
from itwin_profile.recording.samples import Flag
from itwin_profile.recording.steps import Basis, StepMark
from itwin_profile.recording.tallies import PROGRESS
from itwin_profile.timeline.condensing import condense
from itwin_profile.timeline.peers import waiting_for_peers
from itwin_profile.timeline.tallies import Tallies
from itwin_profile.timeline.traces import Array, Trace, make_traces

_MAX_INTERVALS = 10**6  # eleven days at the default interval. A longer call is condensed as it is read.
_BLOCK_ROWS = 1 << 18
_MAX_TALLIES = 100_000  # With more, they are condensed into
_TALLY_CELLS = 1000  # this many cells, which is finer than any chart.
_NO_PROGRESS = StepMark(0.0, 0, 0, 0, 0.0)
_EARLIER_PROFILES = 100  # of format 1, which show when its phases ran


@dataclass(frozen=True, eq=False)
class Call:
    """A trace of the host, one of each GPU, and the tallies. `rank` is None for a launcher or a helper."""

    stream: Stream
    host: Trace
    gpus: list[Trace]
    tallies: Tallies
    rank: int | None
    has_jobs_steps: bool = True  # False for the batches of an evaluation, in a job that trains

    @property
    def start(self) -> float:
        """In Unix time."""
        return self.host.start

    @property
    def end(self) -> float:
        return self.start + self.duration_s

    @property
    def duration_s(self) -> float:
        return self.host.duration_s

    @property
    def is_complete(self) -> bool:
        """Whether its samples reach its end, and nothing of it is damaged."""
        has_last_row = bool((self.host["flags"][-1:] & int(Flag.FINAL)).any())
        return has_last_row and self.stream.outcome is not None and not self.stream.damaged_files

    @property
    def progress(self) -> StepMark:
        """The host's last step, and the totals until then."""
        return _progress(self.tallies) if self.has_jobs_steps else _NO_PROGRESS

    @property
    def first_steps(self) -> list[StepMark]:
        return _first_steps(self.stream) if self.has_jobs_steps else []

    @property
    def basis(self) -> Basis | None:
        """What it counted as a step. None with no step."""
        if not self.first_steps:
            return None
        basis = self.stream.profile.get("step_record", {}).get("basis")
        return Basis.UPDATE if basis is None else Basis(basis)

    @cached_property
    def step_sizes(self) -> Array:
        """A row for each of the steady state's first steps: the MiB that it allocated, and its seconds or 0."""
        event = self.stream.last("step_sizes")
        return np.array(event["steps"] if event else [], float).reshape(-1, 2)

    @property
    def sources(self) -> dict[str, str]:
        """The text of each line that it names."""
        sources = dict(self.stream.profile.get("sources", {}))
        for event in self.stream.events("tally"):
            sources.update(event.get("sources", {}))
        return sources


def load_calls(recording: Recording) -> list[Call]:
    return with_ranks(map(load_call, recording.calls))


def load_call(stream: Stream) -> Call:
    rows = _read_rows(stream)
    tallies = Tallies.of_records(stream.events("tally"), stream.tallies()[0])
    duration_s = float(rows["elapsed_s"][-1]) if len(rows) else 0.0
    return make_call(stream, rows, with_bounded_size(tallies, stream, duration_s))


def make_call(stream: Stream, rows: Array, tallies: Tallies) -> Call:
    """It has the rank that its process gave. `with_ranks` gives the one that it has in the job."""
    profile = stream.profile  # Reading it finds any damage.
    if stream.start.format == 1 and profile:
        earlier = (
            stream.earlier_profiles(_EARLIER_PROFILES) if stream.global_rank == 0 and profile.get("phases") else []
        )
        upgraded = format_1.upgrade_profiles([*earlier, profile])
        stream = stream.with_more(upgraded.events, upgraded.profile)
        tallies = Tallies.of_list(stream.events("tally"), upgraded.tallies)
    return Call(stream, *make_traces(stream, rows), tallies, stream.global_rank)


def with_ranks(calls: Iterable[Call]) -> list[Call]:
    """All the calls of one job, each with its rank in that job and with the GPUs that count for the job."""
    calls = list(calls)
    job = Job.of(call.stream for call in calls)
    best_basis = min(max((call.basis or 0 for call in calls), default=0), Basis.UPDATE)
    labelled = []
    for call in calls:
        rank = job.rank_of(call.stream)
        gpus = call.gpus if rank is not None else [trace for trace in call.gpus if trace.uuid in job.gpus]
        has_jobs_steps = call.basis is None or call.basis >= best_basis
        labelled.append(replace(call, rank=rank, gpus=gpus, has_jobs_steps=has_jobs_steps))
    return _with_waiting(labelled)


def _with_waiting(calls: list[Call]) -> list[Call]:
    waits = waiting_for_peers(calls)
    return [
        replace(call, gpus=[replace(call.gpus[0], peer_waiting=waits[call])]) if call in waits else call
        for call in calls
    ]


def _first_steps(stream: Stream) -> list[StepMark]:
    """The end of each of a call's first steps. They begin again if the script takes over the counting."""
    event = stream.last("first_steps")
    return [StepMark(*mark) for mark in event["marks"]] if event else []


def with_bounded_size(tallies: Tallies, stream: Stream, duration_s: float) -> Tallies:
    """The edges of the stages are kept, so the figures stay the same."""
    if len(tallies) <= _MAX_TALLIES:
        return tallies
    edges_s = [*np.linspace(0, duration_s, _TALLY_CELLS), _progress(tallies).at]
    edges_s += [mark.at for mark in _first_steps(stream)]
    for pause in stream.events("pause"):
        edges_s += [pause["start_s"], pause["start_s"] + pause["seconds"]]
    return tallies.condensed(edges_s)


def _progress(tallies: Tallies) -> StepMark:
    times_s, totals = tallies.running((PROGRESS,))
    if not len(times_s):
        return _NO_PROGRESS
    steps, samples, tokens = (max(round(count), 0) for count in totals[-1, :3])
    return StepMark(float(times_s[-1]), steps, samples, tokens, 0.0)


def _read_rows(stream: Stream) -> Array:
    interval_s = stream.start.settings.probing_interval
    duration_s = stream.last_row_s
    if duration_s <= _MAX_INTERVALS * interval_s:
        return stream.rows()

    cell_s = interval_s * math.ceil(4 * duration_s / interval_s / _MAX_INTERVALS)
    blocks, rows_read, until_s = [stream.rows(max_rows=0)], 0, -math.inf
    while len(rows := stream.rows(rows_read, _BLOCK_ROWS)):
        rows_read += len(rows)
        # Damaged rows are not counted, so after one the next block begins a little early.
        blocks.append(condense(rows[rows["elapsed_s"] > until_s], cell_s))
        until_s = max(until_s, rows["elapsed_s"][-1])
    return np.concatenate(blocks)
