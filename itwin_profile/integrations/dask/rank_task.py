"""The Dask task behind one rank: it waits for the others, runs the work under a monitor, and obeys a stop.

The work starts only on a `RankAssignment` from the caller, who sends one. So a task that Dask runs again runs nothing.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cloudpickle
from distributed import Status, get_client, get_worker, secede

from itwin_profile.common.log import suppress_and_log
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.integrations.dask import process_group
from itwin_profile.integrations.dask.failures import RankFailure
from itwin_profile.integrations.dask.measuring import RankMeasurement
from itwin_profile.integrations.dask.messages import POLL_S, Ended, MessageQueue, Outcome, RankReady, RankTaskSpec, Stop
from itwin_profile.integrations.dask.placement import RankAssignment, RankInfo, set_running_rank
from itwin_profile.integrations.dask.rank_thread import RankThread
from itwin_profile.integrations.dask.relay import OutputCapture

# A rank that reaches a closed store keeps knocking, so every rank gets time to hear of the stop first.
_STORE_GRACE_S = 2.0


class _Claim(NamedTuple):
    """The launch that has this process."""

    token: str
    worker: Any
    key: object


_claims: dict[str, _Claim] = {}  # holds one at most; `setdefault` takes it atomically


def run_rank(pickled_order: bytes, pickled_work: bytes, fetched: dict[str, Any]) -> Outcome:
    """`fetched` holds the keyword arguments that were futures."""
    # Frees the worker's thread for the tasks that compute this rank's data.
    secede()  # type: ignore[no-untyped-call]
    spec: RankTaskSpec = cloudpickle.loads(pickled_order)
    with _sole_rank_of_process(spec.token), ExitStack() as cleanup:
        work = _Work(pickled_work, fetched)
        task = _RankTask(spec, cleanup)
        assignment = task.wait_for_seat()
        return (
            Outcome() if assignment is None else task.run(assignment, functools.partial(work.do_once, assignment.info))
        )


class _Work:
    """The user's function, with its arguments."""

    def __init__(self, pickled: bytes, fetched: dict[str, Any]) -> None:
        func, kwargs, self._takes_meta = cloudpickle.loads(pickled)
        self._call = functools.partial(func, **kwargs, **fetched)

    def do_once(self, info: RankInfo) -> Any:
        call = self._call
        del self._call  # Its arguments may come to hold the process group, which closes with its last reference.
        return call(meta=info) if self._takes_meta else call()


@contextmanager
def _sole_rank_of_process(token: str) -> Iterator[None]:
    worker = get_worker()
    own = _Claim(token, worker, worker.get_current_task())
    while (holder := _claims.setdefault("process", own)) is not own:
        if holder.token == token:
            raise ConfigError("each rank needs a process of its own, but these workers share one: use processes=True")
        if not _is_orphaned(holder.worker, holder.key):
            raise ProfileError("this worker runs a rank of another job; wait for that, or choose others with workers=")
        time.sleep(POLL_S)  # It is on its way out.
    try:
        yield
    finally:
        _claims.clear()


def _is_orphaned(worker: Any, key: object) -> bool:
    """Dask cancels the tasks of a client that has gone, but lets them run on."""
    task = worker.state.tasks.get(key)
    return task is None or task.state == "cancelled" or worker.status in (Status.closing, Status.closed)


class _RankTask:
    """One rank's life on its worker."""

    def __init__(self, spec: RankTaskSpec, cleanup: ExitStack) -> None:
        self._spec = spec
        self._worker: Any = get_worker()
        self._key = self._worker.get_current_task()
        client = get_client()
        self._caller, self._inbox = MessageQueue(client, spec.token), MessageQueue(client, spec.token, spec.rank)
        self._rendezvous = process_group.Rendezvous(self._worker.ip, is_first_worker=spec.rank == 0)
        for each in (self._caller, self._inbox, self._rendezvous):
            cleanup.callback(each.close)
        self._relay = OutputCapture(spec.rank)
        self._assignment: RankAssignment | None = None
        self._stop: Stop | None = None
        self._stopped_at = math.inf

    def wait_for_seat(self) -> RankAssignment | None:
        self._exchange(RankReady(self._spec.rank, self._rendezvous.facts))
        while self._assignment is None and self._stop is None:
            time.sleep(POLL_S / 4)
            self._exchange()
        return None if self._stop else self._assignment

    def run(self, assignment: RankAssignment, call: Callable[[], Any]) -> Outcome:
        measurement = RankMeasurement(self._spec.monitor, assignment.measured_rank())
        thread = RankThread(call, measurement.monitor)
        self._relay.threads.add(thread)
        with self._relay.capturing():
            with process_group.rank_environment(assignment.torchrun_variables(), self._worker.ip):
                set_running_rank(assignment.info)
                try:
                    thread.start()
                    self._watch(thread)
                    self._exchange(Ended(self._spec.rank, self._failure_of(thread)))
                finally:
                    set_running_rank(None)
                    measurement.monitor.stop(failed=thread.pickled_result is None)
                    has_left = process_group.leave_process_group()
            self._keep_store_for_the_others()
            measurement.monitor.finish()
        self._exchange()
        return Outcome(thread.pickled_result, measurement.recording(), is_stuck=thread.is_alive() or not has_left)

    def _watch(self, thread: RankThread) -> None:
        """Until the thread ends, or has had `stop_timeout` to."""
        has_aborted = False
        thread.join(POLL_S)
        while thread.is_alive():
            self._exchange()
            if self._stop is not None:
                thread.interrupt()
                if self._since_stop_s > _STORE_GRACE_S and not has_aborted:
                    has_aborted = True
                    self._rendezvous.close()
                    process_group.abort_collectives()
                if self._since_stop_s > self._spec.stop_timeout_s:
                    return
            thread.join(POLL_S)

    def _failure_of(self, thread: RankThread) -> RankFailure | None:
        """Also for a rank that was stopped: if the caller did not order that, it must hear of it."""
        if thread.pickled_result is not None:
            return None
        return thread.failure or RankFailure(None, "it was stopped")

    def _keep_store_for_the_others(self) -> None:
        while self._spec.rank == 0 and (
            self._stop is None or (self._stop.is_failure and self._since_stop_s < _STORE_GRACE_S)
        ):
            time.sleep(POLL_S)
            self._exchange()
        self._rendezvous.close()

    @property
    def _since_stop_s(self) -> float:
        return time.monotonic() - self._stopped_at

    def _exchange(self, *messages: object) -> None:
        received: list[object] = [Stop(is_failure=True)]  # unless the caller can be reached
        if not _is_orphaned(self._worker, self._key):
            with suppress_and_log("cannot reach the caller"):
                self._caller.send(*self._relay.take(), *messages)
                received = self._inbox.take()
        for message in received:
            if isinstance(message, RankAssignment):
                self._assignment = message
            elif isinstance(message, Stop) and self._stop is None:
                self._stop, self._stopped_at = message, time.monotonic()
