"""Learns how a job computes: from the last of its first steps, so that the steady state pays nothing for it."""

import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from itwin_profile.common.log import suppress_and_log
from itwin_profile.hooks.backward import watch_backward
from itwin_profile.monitor.autograd_graph import MAX_OPERATIONS, add_graph
from itwin_profile.monitor.frames import Frame
from itwin_profile.monitor.precision import forbids_tf32, tf32_users
from itwin_profile.monitor.script_lines import find_lines
from itwin_profile.monitor.torch_devices import started_cuda
from itwin_profile.recording.computation import Computation
from itwin_profile.recording.steps import FIRST_STEPS

_DEBUG_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
}
_QUEUE_PERIOD_OVER_AGE = 0.2
_MAX_THREADS = 512


class ComputationWatch:
    """The training thread tells it of the first steps. The supervisor's thread adds what it samples."""

    def __init__(self, cores: float) -> None:
        self._cores = cores
        self._learnt: Computation | None = None
        self._stop: Callable[[], None] | None = None
        self._backward_line: Frame | None = None
        self._evaluation_s: defaultdict[str, float] = defaultdict(float)
        # It counts once a step follows, unlike a final evaluation.
        self._since_step_s: defaultdict[Frame, float] = defaultdict(float)
        self._steps = 0
        self._first_queued: tuple[float, float] | None = None
        self._queue_due = 0.0

    def note_step(self, steps: int) -> None:
        self.close()
        if steps == FIRST_STEPS - 1 and started_cuda():
            with suppress_and_log("cannot tell how the job computes"):
                self._learnt = Computation(cores=self._cores)
                self._stop = watch_backward(self._read_backward)

    def close(self) -> None:
        if self._stop is not None:
            self._stop()
            self._stop = None

    def add_sample(self, evaluation: Frame | None, seconds: float, steps: int) -> None:
        if steps != self._steps and self._learnt is not None:
            for line, own_s in self._since_step_s.items():
                self._evaluation_s[line.location] += own_s
                self._learnt.lines.setdefault(line.location, [line.location, line.source])
            self._since_step_s.clear()
        self._steps = steps
        if evaluation is not None and steps >= FIRST_STEPS:
            self._since_step_s[evaluation] += seconds

    def collect(self, now: float, steps: int) -> Computation | None:
        if (learnt := self._learnt) is None or steps < FIRST_STEPS:
            return None
        if self._first_queued is None:
            self._first_queued = (now, _queued_s())
            with suppress_and_log("cannot read the script"):
                learnt.lines.update(find_lines(self._backward_line))
        elif learnt.threads > learnt.cores and now > max(self._queue_due, self._first_queued[0]):
            age_s = now - self._first_queued[0]
            learnt.queued_cores = max(_queued_s() - self._first_queued[1], 0.0) / age_s
            self._queue_due = now + _QUEUE_PERIOD_OVER_AGE * age_s
        return replace(learnt, evaluation_s=dict(self._evaluation_s), lines=dict(learnt.lines))

    def _read_backward(self, outputs: Any) -> None:
        learnt, torch = self._learnt, sys.modules["torch"]
        with suppress_and_log("cannot read the step's autograd graph"):
            roots = [output for output in outputs if getattr(output, "is_cuda", False)]
            if learnt is None or not roots or learnt.operations >= MAX_OPERATIONS:
                return
            if not learnt.backward_passes:
                self._read_settings(learnt, torch, roots[0].device)
            has_tf32 = learnt.has_bf16 or torch.version.hip
            add_graph(learnt, [root.grad_fn for root in roots], tf32_users(torch) if has_tf32 else ())

    def _read_settings(self, learnt: Computation, torch: Any, device: Any) -> None:
        frames = (Frame.of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
        self._backward_line = next((frame for frame in frames if frame.is_users), None)
        learnt.forbids_tf32, learnt.threads = forbids_tf32(torch), torch.get_num_threads()
        learnt.has_bf16 = not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
        learnt.debug_modes = [f"{name}={on}" for name, on in _DEBUG_VARIABLES.items() if os.environ.get(name) == on]
        if torch.is_anomaly_enabled():
            learnt.debug_modes.append("anomaly detection")


def _queued_s() -> float:
    """The time for which this process's threads have waited for a core."""
    total_ns = 0
    for thread in os.listdir("/proc/self/task")[:_MAX_THREADS]:
        with suppress(OSError, IndexError):  # It has ended, or the kernel keeps no such count.
            total_ns += int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1])
    return total_ns / 1e9
