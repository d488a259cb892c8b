"""Turns what the trainer reports into facts: tallies of lines, steps and phases, and cuts at the edges of spans."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from itwin_profile.common.redaction import redact
from itwin_profile.recording.events import Event
from itwin_profile.recording.steps import StepRecord
from itwin_profile.sampler.cuts import Edge
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.epochs import EpochLog
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.excerpts import ExcerptLog
from itwin_profile.sampler.lines import LineLog
from itwin_profile.sampler.phases import PhaseLog
from itwin_profile.sampler.protocol import Begin, Mark, RunEdge, Update
from itwin_profile.sampler.steps import StepLog
from itwin_profile.sampler.tallies import TallyLog, tally_period_s

_UPDATE_JITTER_S = 0.1  # An update that is this early still counts as due.


class TrainerNews:
    """News waits here until the readings around it are in. `earlier` and `profile` are a previous sampler's."""

    def __init__(
        self, begin: Begin, event_log: EventLog, tallies: TallyLog, earlier: list[Event], profile: Event
    ) -> None:
        self._origin, self._event_log, self._tallies = begin.at, event_log, tallies
        self.excerpts = ExcerptLog(begin.at, event_log, profile.get("excerpts_s", 0.0))
        self.lines = LineLog(begin.at, tallies, self.excerpts)
        self._steps = StepLog(begin, event_log, tallies)
        self._phases = PhaseLog(begin.at, tallies, EpochLog(begin, event_log, earlier))
        self._reports: deque[tuple[Mark, bool]] = deque()  # each with whether a span begins or ends at it
        self._run_edges: deque[float] = deque()
        self._due_at = -math.inf
        self._step_record = StepRecord.from_profile(profile)
        self._worker_lines: Mapping[str, float] = {}

    def add(self, update: Update) -> None:
        self.lines.add(update)
        self._steps.add(update.progress)
        self._phases.add(update.progress.ended)
        self._step_record, self._worker_lines = update.progress.record, update.worker_lines
        self._reports.extend((mark, True) for mark in update.marks)
        self._reports.append((Mark(update.at, update.progress), False))
        for edge in update.run_edges:
            self._record_run_edge(edge)

    def settle(self, histories: list[DeviceHistory], until: float, has_causes: bool) -> None:
        """Record what lies before `until`, up to which the histories are complete. Infinity ends the call."""
        line_histories = histories if has_causes else []
        while self._run_edges and self._run_edges[0] <= until:
            self._event_log.events(Edge(self._run_edges.popleft(), histories).to_event(self._origin))
        while self._reports and self._reports[0][0].at <= until:
            report, is_edge = self._reports.popleft()
            is_last = until == math.inf and not self._reports
            if is_edge or is_last or report.at >= self._due_at:
                self._tally(report, histories, line_histories, is_last)
            if is_edge:  # After the tallies, since a reader who finds the cut takes them to be there.
                self._event_log.events(Edge(report.at, histories).to_event(self._origin))
        if until == math.inf:
            self.excerpts.close(line_histories)
            self._steps.end(histories)

    def profile(self) -> dict[str, Any]:
        """What the trainer's side has learnt."""
        sources = self.lines.sources
        return {
            "step_record": self._step_record.to_json(),
            "excerpts_s": self.excerpts.recorded_s,
            "worker_lines": self._worker_lines,
            "sources": {line: sources[line] for line in self._worker_lines if line in sources},
        }

    def _tally(
        self, report: Mark, histories: list[DeviceHistory], line_histories: list[DeviceHistory], is_last: bool
    ) -> None:
        at, progress = report
        # Any step may turn out to be the last, so the lines are closed at the newest too.
        edges = [*(mark.at for mark in progress.first_steps), *self._steps.record_long_step(at, histories)]
        for edge in (*edges, min(progress.last_step_at, at), at):
            self.lines.tally(edge, line_histories)
        self._steps.tally(progress, histories)
        self._phases.tally(at, progress, histories, is_last)
        self._tallies.close_batch(at - self._origin)
        self._due_at = at + tally_period_s(at - self._origin) - _UPDATE_JITTER_S

    def _record_run_edge(self, edge: RunEdge) -> None:
        """The event is written at once, since it decides where the samples go. Its cut follows."""
        at = max(edge.at, self._origin)
        self._run_edges.append(at)
        self._event_log.event(
            "run",
            run_id=edge.run_id,
            tracking_uri=redact(edge.tracking_uri),
            experiment_id=edge.experiment_id,
            is_open=edge.is_open,
            thread=edge.thread,
            elapsed_s=at - self._origin,
        )
