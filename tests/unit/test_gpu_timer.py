"""CUDA events as a guest, against a model of one stream on a fake clock."""

import random
import sys
from types import SimpleNamespace

import pytest

from itwin_profile.common.threads import thread_id
from itwin_profile.hooks import cuda_graphs
from itwin_profile.monitor import cuda_events, gpu_timer
from itwin_profile.monitor.gpu_timer import GPUTimer
from itwin_profile.recording.steps import FIRST_STEPS, StepMark, quantile_s


class Cuda:
    """`torch.cuda` with memory on its second device. It has no way to wait, and refuses what a capture forbids."""

    def __init__(self):
        self.now = self.busy_until = 100.0
        self.events, self.devices = 0, set()
        self.is_capturing = self.is_failing = False

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def is_initialized(self):
        return True

    def device_count(self):
        return 2

    def memory_reserved(self, ordinal):
        return ordinal * 2**30

    def is_current_stream_capturing(self):
        return self.is_capturing

    def current_stream(self, device):
        self.devices.add(device)

    def Event(self, enable_timing):
        assert not self.is_capturing
        if self.is_failing:
            raise RuntimeError("an illegal memory access")
        self.events += 1
        at = max(self.now, self.busy_until)
        return SimpleNamespace(
            at=at,
            record=lambda stream: None,
            query=lambda: self.now >= at,
            elapsed_time=lambda end: 1e3 * (end.at - at),
        )


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    for module in (gpu_timer, cuda_events):
        monkeypatch.setattr(module, "monotonic", lambda: cuda.now)
    monkeypatch.setattr(gpu_timer, "_random", random.Random(0))
    return cuda


def train(cuda, timer, steps, load_s, work_s, waits=False):
    marks = []
    for number in range(1, steps + 1):
        fetch = timer.begin_fetch()
        cuda.now += load_s
        fetch.end()
        cuda.launch(work_s)
        marks.append(StepMark(cuda.now, number, 0, 0, 0))
        timer.add_step(marks[-1])
        if waits:
            cuda.now = cuda.busy_until
    return marks


@pytest.mark.parametrize(
    ("load_s", "work_s", "waits", "idle_s"),
    [(0.004, 0.006, True, 0.004), (0.004, 0.006, False, 0), (0.01, 0.006, False, 0.004)],
)
def test_only_the_loading_that_no_kernel_hides_is_idle(cuda, load_s, work_s, waits, idle_s):
    timer = GPUTimer(thread_id())
    train(cuda, timer, 1000, load_s, work_s, waits)
    times = timer.times({})
    assert times.loading_s == pytest.approx(idle_s * (1000 - FIRST_STEPS), abs=0.01)
    assert quantile_s(times.step_bins, 0.5) == pytest.approx(work_s + idle_s, rel=0.02)
    assert cuda.devices == {1}


@pytest.mark.parametrize("steps", [10, 40, 400])
def test_the_steady_state_ends_when_the_gpu_has_finished_its_steps(cuda, steps):
    timer = GPUTimer(thread_id())
    marks = train(cuda, timer, steps, 0.001, 0.1)
    cuda.now = cuda.busy_until
    timer.close()
    start = marks[FIRST_STEPS - 1]
    end = timer.steps.steady_end(start, marks[-1], cuda.now)
    assert (end.steps - start.steps) / (end.at - start.at) == pytest.approx(10, rel=0.03)


def test_few_of_many_short_steps_are_timed(cuda):
    train(cuda, GPUTimer(thread_id()), 5000, 1e-5, 1e-5)
    assert cuda.events < 0.15 * 5000


def test_nothing_is_asked_during_a_capture_on_any_thread(cuda, monkeypatch):
    timer = GPUTimer(thread_id())
    cuda.is_capturing = True
    train(cuda, timer, 10, 0.01, 0.01)
    cuda.is_capturing = False
    monkeypatch.setattr(cuda_graphs, "_capturing_threads", {"a graph": "another thread"})
    train(cuda, timer, 10, 0.01, 0.01)
    assert (cuda.events, timer.times({})) == (0, None)


def test_another_threads_fetches_and_phases_call_no_cuda(cuda):
    timer = GPUTimer(thread_id() + 1)
    timer.enter_phase(("prefetch",))
    timer.leave_phase(("prefetch",))
    assert (timer.begin_fetch(), cuda.events) == (None, 0)


def test_an_error_of_cuda_ends_the_timing_and_not_the_training(cuda):
    timer, cuda.is_failing = GPUTimer(thread_id()), True
    marks = train(cuda, timer, 10, 0.01, 0.01)
    assert timer.steps.steady_end(marks[2], marks[-1], cuda.now) == marks[-1]
