"""What the trainer tells its sampler about MLflow. `identity/runs.py` decides what follows from it."""

import time
from collections import Counter
from collections.abc import Callable

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.threads import RLock, thread_id
from itwin_profile.loggers.mlflow.target import MLflowTarget
from itwin_profile.recording.events import TRAINING_THREAD
from itwin_profile.sampler.protocol import RunEdge


class ScriptRuns:
    """The target that the call was given, or else its default; and each run that the script opens or closes.

    `find_default` gives the tracker that a script has set by now, or None if the sampler is to deliver no more.
    """

    def __init__(
        self,
        training_thread: int,
        tell: Callable[[RunEdge], None],
        find_default: Callable[[], MLflowTarget | None] | None = None,
    ) -> None:
        self.target: MLflowTarget | None = None
        self.has_opened_any = self.is_withdrawn = False
        self._training_thread, self._tell, self._find_default = training_thread, tell, find_default
        self._lock = RLock()
        self._depths: Counter[str] = Counter()  # A callback and `start_run` may both tell of one run.
        self.refresh_default()

    def give(self, target: MLflowTarget) -> None:
        """Deliver the whole call there. The first target that is given counts."""
        with self._lock:
            if self.target is None or self.target.is_default:
                self.target, self._find_default = target, None

    def refresh_default(self) -> None:
        with self._lock, suppress_and_log("cannot ask for the tracker"):  # mlflow may be half imported.
            if self._find_default is None:
                return
            if (found := self._find_default()) is None:
                self.withdraw()
                return
            self.target = found
            if not found.is_default:
                self._find_default = None

    def withdraw(self) -> None:
        """Deliver no more from the sampler. The finalizer still finds the target in the recording."""
        with self._lock:
            self.is_withdrawn, self._find_default = True, None

    def open(self, target: MLflowTarget) -> None:
        """The script has opened a run, or has started a monitor with a target, inside the call."""
        run_id = target.named_run_id
        if run_id is None or (target.run_id and target.parent_run_id):  # It asks for the ranks' own runs.
            return self.give(target)
        with self._lock:
            if not self.has_opened_any and (self.target is None or self.target.is_default):
                self.target, self._find_default = target.as_default(), None
            self.has_opened_any = True
            self._depths[run_id] += 1
            if self._depths[run_id] == 1:
                self._tell_edge(run_id, target, is_open=True)
        return None

    def close(self, target: MLflowTarget) -> None:
        with self._lock:
            if (run_id := target.named_run_id) is not None and self._depths[run_id]:
                self._depths[run_id] -= 1
                if not self._depths[run_id]:
                    self._tell_edge(run_id, target, is_open=False)

    def close_all(self) -> None:
        with self._lock:
            for run_id in +self._depths:
                self._tell_edge(run_id, MLflowTarget(""), is_open=False)
            self._depths.clear()

    def _tell_edge(self, run_id: str, target: MLflowTarget, is_open: bool) -> None:
        thread = TRAINING_THREAD if thread_id() == self._training_thread else thread_id()
        self._tell(RunEdge(run_id, target.tracking_uri, target.experiment_id, time.monotonic(), is_open, thread))
