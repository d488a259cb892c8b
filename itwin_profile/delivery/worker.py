"""One thread for each destination, so that none can hold up another, or the sampling."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from itwin_profile.common.paths import own_command
from itwin_profile.common.redaction import describe
from itwin_profile.common.retry import EVERYTHING, FailurePolicy, NotYetError, OutageError, backoff_s
from itwin_profile.common.threads import Event, Thread, sleep
from itwin_profile.delivery.exporters import Exporter

TRACKER_PERIOD_S = 5.0
FAILED_RANK_WAIT_S = 0.5  # The other ranks hold their GPUs until a failed one exits.
INCOMPLETE = "MLflow did not get everything"
_MAX_PAUSE_S = 10.0
_MAX_PAUSE_AT_END_S = 1.0
_MAX_OUTAGE_WARNINGS = 5


class ExportWorker:
    """Runs an exporter every `period_s`, and after a passing failure again with back-off, until it is given up on."""

    def __init__(self, exporter: Exporter, period_s: float, policy: FailurePolicy) -> None:
        self.name = policy.destination
        self._exporter, self._period_s, self._policy = exporter, period_s, policy
        self._outcome = ""
        self._ending = Event()
        self._is_abandoned = self._is_complete = False
        self._outages = 0
        self._thread = Thread(self._run)

    def end(self, outcome: str) -> None:
        """Say that nothing more will be written."""
        self._outcome = outcome
        self._ending.set()

    def wait(self, deadline: float) -> bool:
        """Whether everything arrived by the `time.monotonic()` instant `deadline`."""
        self._thread.join(max(deadline - time.monotonic(), 0))
        self._is_abandoned = True
        return self._is_complete

    def _run(self) -> None:
        failures = waits = 0
        while not self._is_abandoned:
            has_ended = self._ending.is_set()
            try:
                if not self._policy.attempt(EVERYTHING, partial(self._export, has_ended)) or has_ended:
                    return
                failures = waits = 0
            except NotYetError:
                waits += 1
            except (OutageError, OSError) as error:
                failures += 1
                self._warn_of_outage(failures, error)
            if has_ended:
                sleep(backoff_s(failures + waits, _MAX_PAUSE_AT_END_S))
            else:
                max_s = _MAX_PAUSE_S if failures else self._period_s
                self._ending.wait(backoff_s(failures + waits, max_s) if failures or waits else self._period_s)

    def _export(self, has_ended: bool) -> None:
        self._exporter.export(has_ended)
        if has_ended:
            self._exporter.shutdown(self._outcome)
            self._is_complete = True

    def _warn_of_outage(self, failures: int, error: BaseException) -> None:
        """One failure is no outage: a server closes an idle connection just as we use it."""
        if failures == 2 and self._outages < _MAX_OUTAGE_WARNINGS:
            self._outages += 1
            again = f", outage {self._outages}" if self._outages > 1 else ""
            self._policy.warn(f"cannot deliver to {self.name} ({describe(error)}){again}; recording goes on")


def flush(workers: Sequence[ExportWorker], outcome: str, timeout_s: float) -> list[str]:
    """Deliver the rest, and return the destinations that did not get it in time."""
    deadline = time.monotonic() + timeout_s
    for worker in workers:
        worker.end(outcome)
    return [worker.name for worker in workers if not worker.wait(deadline)]


def sync_notice(state: str, job_folder: Path) -> str:
    """A line that says what MLflow lacks, and the command that delivers it."""
    return f"{state}; to deliver: {own_command('sync', job_folder)}"
