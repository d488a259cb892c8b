"""Which MLflow run gets a whole call, where the script opens several."""

import time
from collections import Counter
from collections.abc import Callable

from itwin_profile.common.threads import RLock, thread_id
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.sampler.protocol import RunEdge, Track

# A run gets the call's start-up too, which cannot be taken back. A sweep of short trials shows itself before this.
FIRST_RUN_DELAY_S = 8.0
_MARGIN_S = 1.0


class RunChoice:
    """The script's first run gets the whole call, unless another follows that is not inside it. Then the job gets a
    run of its own. Every other run of the script's gets its own span.
    """

    def __init__(self, send: Callable[[Track | RunEdge], None]) -> None:
        self._send, self._lock = send, RLock()
        self._track = Track(None)
        self._depths: Counter[str] = Counter()  # A callback and `start_run` may both tell of one run.
        self._first: RunEdge | None = None  # while the target is the script's first run
        self._training_thread = thread_id()
        self.earlier: MLflowTarget | None = None  # where an earlier process of the same job has delivered

    @property
    def target(self) -> MLflowTarget | None:
        return self._track.target

    @property
    def settled_target(self) -> MLflowTarget | None:
        """The target, once the sampler may have begun to deliver to it."""
        return self.target if time.monotonic() > self._track.not_before - _MARGIN_S else None

    def choose(self, target: MLflowTarget, replaces: bool = False) -> None:
        """A choice that is not the script's to change. The first counts."""
        with self._lock:
            now = self.target
            is_same = now and (now.named_run_id, now.needs_new_run) == (target.named_run_id, target.needs_new_run)
            if now is None or (replaces and not is_same):
                self._first = None
                self._set(self._track._replace(target=target, not_before=0.0))

    def fall_back_on(self, target: MLflowTarget) -> None:
        """For a script that dies before any run is chosen."""
        with self._lock:
            if target != self._track.fallback:
                self._set(self._track._replace(fallback=target))

    def fall_back(self) -> None:
        if self._track.fallback is not None:
            self.choose(self._track.fallback)

    def withdraw(self) -> bool:
        """Deliver nothing after all. False if it is too late for that."""
        with self._lock:
            if self.settled_target is not None:
                return False
            self._set(Track(None))
            return True

    def open(self, target: MLflowTarget) -> None:
        with self._lock:
            if (run_id := target.named_run_id) is None:
                return self.choose(target)
            self._depths[run_id] += 1
            if self._depths[run_id] > 1:
                return None
            self._send(edge := RunEdge(run_id, target.tracking_uri, time.monotonic(), True, thread_id()))
            if self.target is None and (self.earlier is None or self.earlier.named_run_id == run_id):
                self._first = edge
                self._set(self._track._replace(target=target, not_before=edge.at + FIRST_RUN_DELAY_S))
            elif self.target is None or (self._first and not self._is_inside(edge, self._first)):
                self.choose(target.with_new_run(), replaces=True)
            return None

    def close(self, target: MLflowTarget) -> None:
        with self._lock:
            if (run_id := target.named_run_id) is not None and self._depths[run_id]:
                self._depths[run_id] -= 1
                if not self._depths[run_id]:
                    self._send(RunEdge(run_id, target.tracking_uri, time.monotonic(), False, thread_id()))

    def close_all(self) -> None:
        with self._lock:
            for run_id in +self._depths:
                self._send(RunEdge(run_id, "", time.monotonic(), False, thread_id()))
            self._depths.clear()

    def _is_inside(self, edge: RunEdge, first: RunEdge) -> bool:
        is_open = self._depths[first.run_id] > 0 and first.thread in (edge.thread, self._training_thread)
        return is_open or edge.run_id == first.run_id

    def _set(self, track: Track) -> None:
        self._track = track
        self._send(track)
