"""The sampler's delivery to MLflow, whose destination can change while the script runs."""

import time
from collections.abc import Callable
from functools import partial

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.retry import FailurePolicy, NotYetError
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.exporters import MLflowExporter
from itwin_profile.delivery.script_runs import SpanExporter
from itwin_profile.delivery.series import SeriesOffset
from itwin_profile.loggers.mlflow.runs import RunTree
from itwin_profile.loggers.mlflow.target import MLflowTarget


class TrackerExporter:
    """Sends the whole call to `target` from `not_before` on, and each of the script's other runs its own span."""

    def __init__(
        self,
        new_cursor: Callable[[], RecordingCursor],
        open_runs: Callable[[MLflowTarget], RunTree],
        offset: Callable[[], SeriesOffset],
        policy: FailurePolicy,
    ) -> None:
        self.target: MLflowTarget | None = None
        self.not_before = 0.0
        self._new_cursor, self._open_runs, self._offset, self._policy = new_cursor, open_runs, offset, policy
        self._served: MLflowTarget | None = None
        self._call: MLflowExporter | None = None
        self._spans: SpanExporter | None = None

    def export(self, has_ended: bool) -> None:
        if (target := self.target) != self._served:
            with suppress_and_log("cannot end the runs that the call went to at first"):
                self.shutdown("returned")
            self._served, self._call, self._spans = target, None, None
        if target is None:
            return
        if not has_ended and time.monotonic() < self.not_before:
            raise NotYetError("the script may open more runs")
        cursor = self._new_cursor()
        self._call = self._call or MLflowExporter(cursor, partial(self._open_runs, target), self._offset, self._policy)
        self._call.export(has_ended)
        if cursor.start.rank.world_size == 1 and self._call.runs is not None:
            self._spans = self._spans or SpanExporter(cursor, target, self._policy, self._call.runs.client)
            self._spans.export(has_ended=False)  # The rest is left to finalizing, which training does not wait for.

    def shutdown(self, outcome: str) -> None:
        if self._call is not None and self._call.runs is not None:
            self._call.shutdown(outcome)
