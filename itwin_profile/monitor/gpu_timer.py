"""Times a sample of the steps, phases and fetches on the GPU's own clock. docs/steps.md has the method."""

import random
from collections import defaultdict
from functools import partial
from itertools import pairwise
from time import monotonic

from itwin_profile.common.threads import thread_id
from itwin_profile.monitor.cuda_events import CudaEvents, Stamp
from itwin_profile.recording.steps import FIRST_STEPS, SIZED_STEPS, GPUTimes, Histogram, StepMark, bin_of, quantile_s
from itwin_profile.sampler.protocol import PhasePath

_ALWAYS_TIMED = 16  # enough for a median, however far the host is ahead
_GAP_GROWS_EVERY = 100  # occurrences: the more there have been, the smaller a share tells their mean
_MIN_GAP_S = 0.01  # A timed step costs about 0.1 ms, which is then 1% of the time.
_MAX_MEAN_GAP = 32
_ALLOCATIONS_PERIOD_S = 0.5
_MIN_TIMED_SHARE = 0.9  # of a phase's occurrences that the sample must stand for
_MAX_OVERRUN = 0.01  # of the steady state, by which its estimated end may lie in the future


class Sampling:
    """Chooses which occurrences of one thing are timed. The gaps are random, so as not to beat with the loop."""

    def __init__(self) -> None:
        self.count = 0
        self._last_timed = 0
        self._next_timed = 1
        self._last_timed_at = 0.0

    def take(self) -> int:
        """Count an occurrence. Returns for how many it stands, which is 0 if it is not to be timed."""
        self.count += 1
        if self.count < self._next_timed:
            return 0
        weight = self.count - self._last_timed
        now = monotonic()
        mean_gap = 1
        if self.count >= _ALWAYS_TIMED:
            period_s = max(now - self._last_timed_at, 1e-9) / weight
            mean_gap = min(1 + max(self.count // _GAP_GROWS_EVERY, int(_MIN_GAP_S / period_s)), _MAX_MEAN_GAP)
        self._last_timed, self._last_timed_at = self.count, now
        self._next_timed = self.count + _random.randint(1, 2 * mean_gap - 1)
        return weight


_random = random.Random()  # Not the global one, whose sequence the user may have seeded.


class StepTimer:
    """The lengths of steps, and when the GPU has finished them. Its host may be hundreds of steps ahead."""

    def __init__(self, events: CudaEvents) -> None:
        self.bins: Histogram = {}
        self.last_stamp: Stamp | None = None
        self._events = events
        self._sampling = Sampling()
        self._weight = 0  # of the step that is running
        self._stamped_steps = 0
        self._allocated_MiB: list[float] = []  # in all, at the end of each step from the last of the first ones on
        self._allocations_read_at = 0.0
        self.held_MiB: list[float] = []
        self._seconds: dict[int, float] = {}  # of those steps that were timed
        self._finished: tuple[StepMark, float] | None = None  # as the host dated it, and when the GPU was done

    def add(self, step: StepMark) -> None:
        """A timed step needs an event at its end, and one at the end of the step before."""
        if step.steps <= FIRST_STEPS:
            self._events.check_device_soon()
        self._time(step)
        self._note_allocations(step)

    def _time(self, step: StepMark) -> None:
        weight = self._weight
        self._weight = self._sampling.take() if step.steps >= FIRST_STEPS else 0
        if not (weight or self._weight) or (stamp := self._events.record()) is None:
            return
        if step.steps != self._stamped_steps + 1:
            weight = 0
        is_chained = self._events.measure(self.last_stamp, stamp, partial(self._on_passed, step, weight))
        if not is_chained:
            self._finished = (step, step.at)  # The GPU's clock is counted from here.
        self.last_stamp, self._stamped_steps = stamp, step.steps

    def sizes(self) -> list[tuple[float, float]]:
        """For each of the steady state's first steps: the MiB that it allocated, and its seconds or 0."""
        allocated_MiB = enumerate(pairwise(self._allocated_MiB[:]), FIRST_STEPS + 1)
        return [(after - before, self._seconds.get(step, 0.0)) for step, (before, after) in allocated_MiB]

    def steady_end(self, start: StepMark, last: StepMark, now: float) -> StepMark:
        """The host's `last` step, dated by the GPU. If the GPU is not that far by `now`, the last that it finished."""
        if self._finished is None or self._events.is_broken:
            return last
        finished, finished_at = self._finished
        usual_s = quantile_s(dict(self.bins), 0.5)
        if usual_s is not None:
            gpu_bound_s = (last.steps - finished.steps) * usual_s
            host_bound_s = last.at - max(finished.at, finished_at)
            end = finished_at + max(gpu_bound_s, host_bound_s)
            if end - now <= _MAX_OVERRUN * (end - start.at):
                return last._replace(at=min(end, now))
        return finished._replace(at=finished_at)

    def _note_allocations(self, step: StepMark) -> None:
        """What a step allocates grows with its batch, and so tells its size where nothing else does."""
        is_next = step.steps == FIRST_STEPS + len(self._allocated_MiB) <= FIRST_STEPS + SIZED_STEPS
        is_due = step.steps > FIRST_STEPS and step.at - self._allocations_read_at >= _ALLOCATIONS_PERIOD_S
        if not (is_next or is_due):
            return
        self._allocations_read_at = step.at
        if (figures := self._events.allocated_MiB()) is None:
            return
        allocated_MiB, held_MiB = figures
        self.held_MiB = [*(self.held_MiB[:1] or [held_MiB]), held_MiB]
        if is_next:
            self._allocated_MiB.append(allocated_MiB)

    def _on_passed(self, step: StepMark, weight: int, seconds: float) -> None:
        if weight and step.steps <= FIRST_STEPS + SIZED_STEPS:
            self._seconds[step.steps] = seconds
        if weight:
            number = bin_of(seconds)
            self.bins[number] = self.bins.get(number, 0) + weight
        if self._finished is not None and step.steps > self._finished[0].steps:
            self._finished = (step, min(self._finished[1] + seconds, monotonic()))  # The two clocks drift apart.


class FetchTimer:
    """How long a DataLoader's fetches take, and for which share of that time the job's stream has nothing to do.

    The GPU reaches an event before a fetch when its queue has run dry, and one after it when the fetch has ended.
    """

    def __init__(self, events: CudaEvents) -> None:
        self.host_s = 0.0
        self._events = events
        self._sampling = Sampling()
        self._depth = 0  # A Dataset may have a DataLoader of its own.
        self._began_at = 0.0
        self._start: Stamp | None = None
        self._weight = 0
        self._timed_host_s = self._timed_idle_s = 0.0

    @property
    def idle_share(self) -> float | None:
        return min(self._timed_idle_s / self._timed_host_s, 1.0) if self._timed_host_s else None

    def begin(self, last_step: Stamp | None) -> None:
        self._depth += 1
        if self._depth == 1:
            self._weight = self._sampling.take()
            self._start = self._events.record(beside=last_step) if self._weight else None
            self._began_at = monotonic()

    def end(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        host_s = monotonic() - self._began_at
        self.host_s += host_s
        if self._start is not None:
            end = self._events.record(beside=self._start)
            self._events.measure(self._start, end, partial(self._on_passed, self._weight, host_s))

    def _on_passed(self, weight: int, host_s: float, idle_s: float) -> None:
        self._timed_host_s += weight * host_s
        self._timed_idle_s += weight * idle_s


class PhaseTimer:
    """One phase's time on the GPU's clock."""

    def __init__(self) -> None:
        self._sampling = Sampling()
        self._start: Stamp | None = None
        self._weight = self._timed_count = 0
        self._timed_s = 0.0

    def seconds(self, count: int) -> float | None:
        """Of all `count` occurrences. None where too many were before CUDA's start, or on another thread."""
        if not self._timed_count or self._timed_count < _MIN_TIMED_SHARE * count:
            return None
        return self._timed_s * count / self._timed_count

    def enter(self, events: CudaEvents) -> None:
        self._weight = self._sampling.take()
        self._start = events.record() if self._weight else None

    def leave(self, events: CudaEvents) -> None:
        if self._start is not None:
            events.measure(self._start, events.record(), partial(self._on_passed, self._weight))
            self._start = None

    def _on_passed(self, weight: int, seconds: float) -> None:
        self._timed_count += weight
        self._timed_s += weight * seconds


class GPUTimer:
    """All that one call times on the GPU. The training thread is the one that made the last step."""

    def __init__(self, training_thread: int) -> None:
        self._events = CudaEvents(training_thread)
        self.steps = StepTimer(self._events)
        self._fetches = FetchTimer(self._events)
        self._steady_fetching_s: float | None = None  # None with no steady state
        self._phases: defaultdict[PhasePath, PhaseTimer] = defaultdict(PhaseTimer)

    def add_step(self, step: StepMark, thread: int | None = None) -> None:
        self._events.training_thread = thread or self._events.training_thread
        if step.steps == 1:  # The script may have begun to count its own.
            self.steps = StepTimer(self._events)
        if step.steps == FIRST_STEPS:
            self._fetches = FetchTimer(self._events)
        self._steady_fetching_s = self._fetches.host_s if step.steps > FIRST_STEPS else None
        self.steps.add(step)

    def begin_fetch(self) -> FetchTimer | None:
        """Call `end` on the result. None on another thread, whose fetches do not hold training up."""
        if thread_id() != self._events.training_thread:
            return None
        self._fetches.begin(self.steps.last_stamp)
        return self._fetches

    def enter_phase(self, path: PhasePath) -> None:
        self._phases[path].enter(self._events)

    def leave_phase(self, path: PhasePath) -> None:
        self._phases[path].leave(self._events)

    def close(self) -> None:
        self._events.read_all_passed()

    def times(self, phase_counts: dict[PhasePath, int]) -> GPUTimes | None:
        """From any thread. None if nothing has been timed."""
        times = GPUTimes(dict(self.steps.bins), held_MiB=self.steps.held_MiB)
        for path, phase in self._phases.items():
            if (seconds := phase.seconds(phase_counts[path])) is not None:
                times.phases_s["/".join(path)] = seconds
        if (idle_share := self._fetches.idle_share) is not None:
            times.fetching_s = self._fetches.host_s if self._steady_fetching_s is None else self._steady_fetching_s
            times.loading_s = idle_share * times.fetching_s
        return None if times == GPUTimes() else times
