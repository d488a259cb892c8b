"""The caller's side of a job: starts the ranks together, relays what they say, and stops all if one fails."""

import asyncio
import math
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle
from distributed import KilledWorker

from itwin_profile.common.log import WarnOnce, suppress_and_log, warn
from itwin_profile.integrations.dask.failures import RankError, WorkerLostError
from itwin_profile.integrations.dask.measuring import MonitorPlan
from itwin_profile.integrations.dask.messages import POLL_S, Ended, MessageQueue, Outcome, RankReady, RankTaskSpec, Stop
from itwin_profile.integrations.dask.placement import WorkerFacts, assign_ranks
from itwin_profile.integrations.dask.rank_task import run_rank
from itwin_profile.integrations.dask.relay import Printed, Reported

OnProgress = Callable[[int, dict[str, Any]], object]

_AHEAD_OF_OTHER_TASKS = 1000
_SLOW_START_S = 60.0
_CLEANUP_MARGIN_S = 20.0
_RESTART_TIMEOUT_S = 60
_FIRST_TRANSFER_TIMEOUT_S = 30


class Coordinator:
    """`addresses` are the workers' in rank order."""

    def __init__(
        self,
        client: Any,
        addresses: Sequence[str],
        plan: MonitorPlan,
        on_progress: OnProgress | None,
        stop_timeout_s: float,
    ) -> None:
        self._client, self._addresses, self._plan = client, addresses, plan
        self._on_progress, self._stop_timeout_s = on_progress or _print_progress, stop_timeout_s
        self._token = f"itwin-profile-{uuid.uuid4().hex}"
        self._pending: dict[int, Any] = {}  # the futures of ranks that are neither back nor lost
        self._facts: dict[int, WorkerFacts] = {}
        self._ended: set[int] = set()
        self._lost: list[int] = []
        self._first_error: BaseException | None = None
        self._stop: Stop | None = None
        self._give_up_at = math.inf
        self._warn_once = WarnOnce()
        self.outcomes: dict[int, Outcome] = {}

    def run(self, pickled_work: bytes, futures: Mapping[str, Any]) -> None:
        """Fill `outcomes`, as far as the ranks came back, and raise what went wrong first."""
        self._inbox = MessageQueue(self._client, self._token)
        self._outboxes = [MessageQueue(self._client, self._token, rank) for rank in range(len(self._addresses))]
        try:
            self._submit(pickled_work, futures)
            try:
                self._follow()
            except KeyboardInterrupt as interrupt:
                warn("stopping the ranks and keeping their samples; interrupt again to leave at once")
                self._fail(interrupt)
                self._follow()
            self._restart_stuck_workers()
        finally:
            with suppress_and_log("cannot cancel the tasks"):  # The scheduler may be what failed.
                self._client.cancel(list(self._pending.values()))
                for mailbox in (self._inbox, *self._outboxes):
                    mailbox.close()
        if self._lost and not isinstance(self._first_error, KeyboardInterrupt):
            # Its peers often fail before the scheduler knows, and their errors only tell of a closed connection.
            raise WorkerLostError(f"{self._name(self._lost[0])} was lost with its worker") from self._first_error
        if self._first_error is not None:
            raise self._first_error

    def _submit(self, pickled_work: bytes, futures: Mapping[str, Any]) -> None:
        # Scattered, since it may hold arrays that would burden the scheduler as part of a graph.
        (work,) = self._client.scatter([pickled_work], workers=list(self._addresses), hash=False)
        for rank, address in enumerate(self._addresses):
            self._pending[rank] = self._client.submit(
                run_rank,
                cloudpickle.dumps(RankTaskSpec(self._token, rank, self._plan, self._stop_timeout_s)),
                work,
                dict(futures),
                key=(self._token, rank),
                workers=[address],
                allow_other_workers=False,
                retries=0,
                priority=_AHEAD_OF_OTHER_TASKS,
            )
        self._submitted_at = time.monotonic()

    def _follow(self) -> None:
        while self._pending:
            time.sleep(POLL_S / 2)
            # Looked at first: whatever these tasks have sent is then in the mailbox.
            done = [rank for rank, future in self._pending.items() if future.done()]
            for message in self._inbox.take():
                self._handle(message)
            for rank in done:
                self._collect(rank)
            present = self._client.nthreads()
            for rank in [rank for rank in self._pending if self._addresses[rank] not in present]:
                self._lose(rank)
            if time.monotonic() > self._give_up_at and self._pending:
                self._fail(RankError(f"{self._name(min(self._pending))} does not answer"))
                return
            if time.monotonic() - self._submitted_at > _SLOW_START_S and self._stop is None:
                for rank in self._pending.keys() - self._facts.keys():
                    self._warn_once(f"still waiting for {self._name(rank)} to start; is the worker busy or paused?")

    def _handle(self, message: object) -> None:
        if isinstance(message, Printed):
            own_notice = message.line.startswith("itwin-profile: ")  # These name their rank already.
            prefix = "" if own_notice else f"[rank {message.rank}] "
            print(prefix + message.line, file=getattr(sys, message.stream), flush=True)
        elif isinstance(message, Reported) and self._first_error is None:
            try:
                self._on_progress(message.rank, cloudpickle.loads(message.pickled_values))
            except Exception as error:
                self._fail(error)
        elif isinstance(message, RankReady):
            self._admit(message)
        elif isinstance(message, Ended) and self._stop is None:  # After a stop, failures are its effects.
            self._ended.add(message.rank)
            if message.failure is not None:
                self._fail(message.failure.rebuild(self._name(message.rank)))
            elif len(self._ended) == len(self._addresses):
                self._send_stop(is_failure=False)

    def _admit(self, ready: RankReady) -> None:
        if ready.rank in self._facts:  # Its worker came back at the same address, and Dask gave it the task again.
            self._lose(ready.rank)
            return
        self._facts[ready.rank] = ready.facts
        if len(self._facts) == len(self._addresses) and self._stop is None:
            assignments = assign_ranks([facts for _, facts in sorted(self._facts.items())])
            for outbox, assignment in zip(self._outboxes, assignments, strict=True):
                outbox.send(assignment)

    def _collect(self, rank: int) -> None:
        if (future := self._pending.get(rank)) is None:
            return
        try:
            self.outcomes[rank] = self._result_of(future, self._addresses[rank])
        except KilledWorker:
            self._lose(rank)
        except (asyncio.CancelledError, CancelledError) as error:
            self._fail(RankError(f"Dask cancelled {self._name(rank)}: {error}"))
        except Exception as error:
            self._fail(error)
        self._pending.pop(rank, None)

    def _result_of(self, future: Any, address: str) -> Outcome:
        """If the worker dies now, Dask waits for ever to compute the result there again. Hence the time limit."""
        timeout_s = _FIRST_TRANSFER_TIMEOUT_S
        while True:
            try:
                outcome: Outcome = future.result(timeout_s)
                return outcome
            except (TimeoutError, asyncio.TimeoutError):
                if future.status == "error":
                    raise
                if future.status != "finished" or address not in self._client.nthreads():
                    raise WorkerLostError(f"the worker on {address} was lost with its rank's result") from None
                timeout_s *= 4

    def _lose(self, rank: int) -> None:
        if (future := self._pending.pop(rank, None)) is not None:
            future.cancel()
            self._lost.append(rank)
            self._send_stop(is_failure=True)

    def _fail(self, error: BaseException) -> None:
        self._first_error = self._first_error or error
        self._send_stop(is_failure=True)

    def _send_stop(self, is_failure: bool) -> None:
        if self._stop is not None:
            return
        self._stop, settings = Stop(is_failure), self._plan.settings
        if is_failure:
            limits_s = (self._stop_timeout_s, settings.flush_timeout, settings.finish_timeout, _CLEANUP_MARGIN_S)
            self._give_up_at = time.monotonic() + sum(limits_s)
        for outbox in self._outboxes:
            outbox.send(self._stop)
        # A rank that still waits for a thread has nothing to stop or to bring back.
        for rank in self._pending.keys() - self._facts.keys():
            self._pending.pop(rank).cancel()

    def _restart_stuck_workers(self) -> None:
        """A thread that is blocked outside Python ends only with its process."""
        for rank in sorted({*self._pending, *(rank for rank, outcome in self.outcomes.items() if outcome.is_stuck)}):
            try:
                self._client.restart_workers([self._addresses[rank]], timeout=_RESTART_TIMEOUT_S)
            except Exception as error:
                warn(f"{self._name(rank)} did not stop, and its worker could not be restarted ({error})")
            else:
                warn(f"{self._name(rank)} did not stop, so its worker was restarted")

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._addresses[rank]}"


def _print_progress(rank: int, values: dict[str, Any]) -> None:
    shown = (f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items())
    print(f"[rank {rank}]", *shown, file=sys.stderr, flush=True)
