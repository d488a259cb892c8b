"""The self-test's last part: it trains a small model on torch's GPU, and checks what the measurement says of it."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from itwin_profile.analysis.results import Summary
from itwin_profile.cli.doctor.checks import Check
from itwin_profile.common.redaction import describe
from itwin_profile.common.units import format_duration
from itwin_profile.monitor import GPUMonitor
from itwin_profile.recording.lines import DATA_LOADING
from itwin_profile.recording.steps import FIRST_STEPS
from itwin_profile.settings import Settings

_SECTION = "Self-test: training"
_STEPS = 120  # of each kind: launched one kernel at a time, and replayed from a graph
_LOAD_S = 0.03  # far shorter than a sensor's window, so that only CUDA events can place it
_CAPTURE_PAUSE_S = 1.2  # longer than the time between two rounds of our threads
_ROWS = 2048
_WIDTH = 2048
_TOLERANCE = 0.2  # of a step's time and of the idle time


class _SlowBatches:
    """A Dataset that knows for how long it has kept the GPU waiting."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.waits_s: list[float] = []

    def __len__(self) -> int:
        return _STEPS

    def __getitem__(self, index: int) -> Any:
        started_at = time.monotonic()
        time.sleep(_LOAD_S)
        self.waits_s.append(time.monotonic() - started_at)
        return self._batch


class _Training:
    """Each step waits for its loss, so the GPU is idle for all of the loading."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        layers = [torch.nn.Linear(_WIDTH, _WIDTH, device="cuda") for _ in range(4)]
        self._model = torch.nn.Sequential(*layers)
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=1e-5, capturable=True)
        self._inputs = torch.randn(_ROWS, _WIDTH, device="cuda")
        self.data = _SlowBatches(torch.zeros(1))
        self.step_times_s: list[float] = []

    def run_eagerly(self) -> None:
        """On a side stream, as torch asks of the steps before a capture."""
        self._torch.cuda.synchronize()
        with self._torch.cuda.stream(self._torch.cuda.Stream()):
            for _ in self._timed_batches():
                self._optimizer.zero_grad()
                self._step().item()

    def run_as_graph(self) -> None:
        graph = self._torch.cuda.CUDAGraph()
        self._optimizer.zero_grad()
        with self._torch.cuda.graph(graph):
            time.sleep(_CAPTURE_PAUSE_S)
            loss = self._step()
        for _ in self._timed_batches():
            graph.replay()
            loss.item()

    def _step(self) -> Any:
        loss = self._model(self._inputs).square().mean()
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def _timed_batches(self) -> Iterator[Any]:
        started_at = time.monotonic()
        for batch in self._torch.utils.data.DataLoader(self.data):
            yield batch
            self.step_times_s.append(time.monotonic() - started_at)
            started_at = time.monotonic()


def check_training(settings: Settings, torch: Any) -> Iterator[Check]:
    training = _Training(torch)
    needed = {"warmup_time": 0, "idle_causes": True, "auto_steps": True, "cuda_events": True}
    capture = Check(_SECTION, True, "a CUDA graph was captured and replayed while it was measured")
    with GPUMonitor(**{**asdict(settings), **needed}) as monitor:
        training.run_eagerly()
        try:
            training.run_as_graph()
        except RuntimeError as error:
            capture = Check(_SECTION, False, f"the capture of a CUDA graph failed ({describe(error)})")
    yield capture
    yield from _judge(monitor.summary, training)
    yield Check(_SECTION, True, f"the recording is in {monitor.job_folder}")


def _judge(summary: Summary, training: _Training) -> Iterator[Check]:
    steps = len(training.step_times_s)
    yield Check(_SECTION, summary.steps == steps, f"counted {summary.steps} of {steps} steps")

    true_s = sorted(training.step_times_s)[steps // 2]
    timed_s = summary.steady.gpu_step_time_s if summary.steady else None
    text = f"CUDA events give {format_duration(timed_s)} for a step of {format_duration(true_s)}"
    yield Check(_SECTION, abs((timed_s or 0) - true_s) <= _TOLERANCE * true_s, text)

    if summary.idle_s is None:
        yield Check(_SECTION, None, "idle causes cannot be checked, since this GPU gives no utilisation")
        return
    planted_s = sum(training.data.waits_s[FIRST_STEPS:])
    causes = summary.steady.idle if summary.steady else []
    found_s = sum(cause.seconds for cause in causes if cause.cause == DATA_LOADING)
    text = f"found {found_s:.1f} s of the {planted_s:.1f} s of idleness planted in data loading"
    yield Check(_SECTION, abs(found_s - planted_s) <= _TOLERANCE * planted_s, text)
    kinds = [finding.kind for finding in summary.findings]
    yield Check(_SECTION, "input_bound" in kinds, f"findings: {', '.join(kinds) or 'none'}")
