"""Runs the sampler's own logic on a fake clock, against a model of a card.

A minute of a job takes a fraction of a second. The model follows `simgpu/board.h`, and takes the same `Card`.
"""

import math
import os
import random
from bisect import bisect_right
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from itertools import takewhile
from types import SimpleNamespace
from unittest import mock

from itwin_profile.analysis.summary import summarize
from itwin_profile.backends.base import Device, Sensor, Status
from itwin_profile.backends.host import HostReading
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.monitor import steps as steps_module
from itwin_profile.monitor.stack_sampler import sample_period_s
from itwin_profile.monitor.steps import StepCounter
from itwin_profile.recording.events import CALL
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.recording.reader import open_recording
from itwin_profile.recording.steps import FIRST_STEPS, GPUTimes, StepRecord
from itwin_profile.sampler import recorder as recorder_module
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import RawReading, SensorSchedule
from itwin_profile.sampler.protocol import Begin, Progress, SamplerConfig, Snapshot, StackSample, Update
from itwin_profile.settings import Settings
from tests.simgpu.simgpu import CARDS, Card
from tests.support.rules import JobTruth, check_rules

START, UNIX_START = 1000.0, 1.79e9
_EDGE_S = 0.7  # of power that a slow sensor may put on the wrong side of a call's ends
HOST = CodeLocation("host", "top-level code", "train.py:1")
LOADING, SAVING = (
    CodeLocation("host", "data loading", "train.py:2"),
    CodeLocation("host", "checkpointing", "train.py:3"),
)
FORWARD, BACKWARD = (
    CodeLocation("compute", "forward", "train.py:4"),
    CodeLocation("compute", "backward pass", "train.py:5"),
)
AUGMENT, OPTIMIZER = (
    CodeLocation("host", "augment", "train.py:6"),
    CodeLocation("compute", "optimizer step", "train.py:7"),
)


def card_like(name, **changes):
    return Card(*(changes.get(field, getattr(CARDS[name], field)) for field, _ in Card._fields_))


class Job:
    """What the GPU and the training thread do from `START` on, built piece by piece."""

    def __init__(self, card):
        self.card = CARDS[card] if isinstance(card, str) else card
        self.busy_W = 0.85 * self.card.default_limit_watts
        self.end = START
        self.idle_s = Counter()  # the truth, by cause
        self.spans, self.steps = [], []
        self.step_sizes, self.idle_cores, self.record = [], None, {}
        self._starts, self._pieces = [0.0], [(self.card.idle_watts, 0.0, 0.0, 0.0, HOST)]

    def add(self, seconds, busy=0.0, site=HOST, watts=None):
        watts = self.card.idle_watts + busy * (self.busy_W - self.card.idle_watts) if watts is None else watts
        self._pieces.append((watts, busy, self.joules_at(self.end), self.busy_s_at(self.end), site))
        self._starts.append(self.end)
        self.end += seconds
        self.idle_s[site.cause] += (1 - busy) * seconds
        return self

    def bursts(self, seconds, seed=0):
        lengths, end = random.Random(seed), self.end + seconds
        while self.end < end:
            self.add(lengths.uniform(0.1, 0.5)).add(lengths.uniform(0.1, 0.7), 1.0)
        return self

    def repeat(self, seconds, *step, jitter=0.03, seed=0, counts=None):
        """Each part of `step` is (seconds, busy share, site). `counts` are its samples, tokens and FLOPs."""
        lengths, end = random.Random(seed), self.end + seconds
        while self.end < end:
            for part_s, *rest in step:
                self.add(part_s * lengths.uniform(1 - jitter, 1 + jitter), *rest)
            self.steps += [(self.end - 1e-6, counts)] if counts else []
        return self

    @property
    def true_J(self):
        return self.joules_at(self.end) - self.joules_at(START)

    def joules_at(self, at):
        index = bisect_right(self._starts, at) - 1
        return self._pieces[index][2] + self._pieces[index][0] * (at - self._starts[index])

    def busy_s_at(self, at):
        index = bisect_right(self._starts, at) - 1
        return self._pieces[index][3] + self._pieces[index][1] * (at - self._starts[index])

    def loading_between(self, start, end):
        """What CUDA events around each fetch would tell."""
        times = GPUTimes()
        for index in range(bisect_right(self._starts, start), bisect_right(self._starts, end) - 1):
            _, busy, _, _, site = self._pieces[index]
            if site == LOADING:
                seconds = self._starts[index + 1] - self._starts[index]
                times.fetching_s += seconds
                times.loading_s += (1 - busy) * seconds
        return times

    def memory_MiB_at(self, at):
        return 1024

    def host_at(self, at):
        return HostReading(None, None, None)

    def reserved_MiB_at(self, at):
        return None

    def site_at(self, at):
        return self._pieces[bisect_right(self._starts, at) - 1][4]


class Sensors:
    """`missing` sensors fail, as all do between the instants of `lost`. `gain` multiplies the counter."""

    def __init__(self, job, seed=0, missing=(), lost=(0, 0), gain=1.0, power_window_s=1.0, other_reads_per_s=0):
        self._job, self._card, self._seed = job, job.card, seed
        self._missing, self._lost, self._power_window_s = missing, lost, power_window_s
        self._gain = gain * (1 - other_reads_per_s * job.card.lost_per_read)
        self._phase_s = random.Random(seed).uniform(0, 10)
        self._read_at = self._shown_at = self._shown_lost_J = self.lost_J = self.cpu_s = 0.0
        self.reads = Counter()

    def read(self, sensor, at):
        card, seconds = self._card, 2e-5
        self.reads[sensor] += 1
        if sensor in self._missing or self._lost[0] <= at < self._lost[1]:
            return RawReading(sensor, at, seconds, None)
        tick = self._last_update(at, card.period)
        if sensor in (Sensor.COUNTER, Sensor.INSTANT_POWER):
            if tick != self._shown_at:
                self._shown_at, self._shown_lost_J = tick, self.lost_J
            missed_s, self._read_at = min(at - self._read_at, card.lost_per_read), at
            self.lost_J += self._job.joules_at(at) - self._job.joules_at(at - missed_s)
            seconds += card.call_seconds
        self.cpu_s += seconds
        if sensor is Sensor.COUNTER:
            value = round(self._gain * (self._job.joules_at(tick) - self._shown_lost_J), 3)
        elif sensor is Sensor.UTILIZATION:
            value = round(100 * _mean(self._job.busy_s_at, self._last_update(at, card.util_period), card.util_window))
        else:
            window_s = self._power_window_s if sensor is Sensor.POWER else card.instant_window
            noise = card.noise * random.Random(f"{self._seed} {tick:.4f}").uniform(-1, 1)
            value = round(_mean(self._job.joules_at, tick, window_s) * (1 + noise), 3)
        return RawReading(sensor, at, seconds, value)

    def _last_update(self, at, period_s):
        return math.floor((at + self._phase_s) / period_s) * period_s - self._phase_s


def _mean(cumulative, end, window_s):
    return (cumulative(end) - cumulative(end - window_s)) / window_s


class _Devices:
    """Stands in for the threads that open the driver and poll it."""

    is_simulated, driver_silent_s = False, 0.0

    def __init__(self, run, event_log):
        self._run = run
        history = DeviceHistory(0, lambda kind, message: event_log.incident(kind, message, 0))
        history.default_power_limit_W = run.job.card.default_limit_watts
        self.histories, self.schedule = [history], SensorSchedule(history)
        device = Device(
            f"GPU-{run.gpu_number}",
            "Modelled GPU",
            0,
            memory_total_MiB=81_000,
            default_power_limit_W=history.default_power_limit_W,
        )
        event_log.device(
            0, {name: value for name, value in asdict(device).items() if name != "handle"}, run.holds_memory
        )
        self.due, self._passes = run.now, []

    def poll(self):
        """One pass. As in `DevicePoller`, routine ones are observed together."""
        run, began_at, readings = self._run, self._run.now, []
        if not self._passes:
            self._sensors, self._later = self.schedule.due(began_at), self.schedule.routine_passes(began_at)
        for sensor in self._sensors:
            readings.append(run.sensors.read(sensor, run.now))
            run.now += readings[-1].seconds
        self._passes.append((began_at, readings))
        run.wakeups += 1
        if all(each.value is not None for each in readings) and self._later:
            self.histories[0].heard_at, self.due = run.now, self._later.pop(0) + run.lateness()
        else:
            self._observe()

    def _observe(self):
        while self._passes:
            self.schedule.observe(*self._passes.pop(0))
        self.histories[0].add_status(self._run.now, Status(memory_used_MiB=self._run.job.memory_MiB_at(self._run.now)))
        self.due = self.schedule.next_read_at() + self._run.lateness()

    def begin(self, at):
        self.schedule.mark(at)

    def follow_trainer(self, update):
        pass

    def end(self, at):
        self.schedule.mark(at)
        self._observe()
        self.due = self._run.now
        while self.due < at + 0.4 and not self.schedule.has_passed(at):
            self._run.now = max(self.due, self._run.now)
            self.poll()
        self.schedule.close(at)


class Run:
    """Measures `job` into `savedir`. Nothing of the sampler runs between the instants of `frozen`.

    Nor does the trainer, if `is_suspended`. At `killed_at`, it dies with the trainer. `begins_s` is when it begins
    among others of the job, and `subject` what it is of. Every job that is made is held against the rules.
    """

    def __init__(
        self,
        savedir,
        job,
        seed=0,
        late_s=0.0005,
        frozen=(0, 0),
        rank=0,
        world_size=1,
        warmup_time=0,
        log_interval=None,
        job_id="job",
        loader=None,
        sources={},  # noqa: B006
        has_events=False,
        holds_memory=True,
        gpu_number=None,
        begins_s=0.0,
        killed_at=math.inf,
        outcome="returned",
        subject=CALL,
        pid=None,
        checks=True,
        is_suspended=True,
        **faults,
    ):
        self.job, self.sensors, self.rank = job, Sensors(job, seed, **faults), rank
        self._random, self._late_s, self._frozen = random.Random(seed), late_s, frozen
        self._is_suspended, self._snapshot, self.warnings = is_suspended, Snapshot([], []), []
        self.now, self.wakeups = START - 0.02, 0
        self._has_events, self.holds_memory = has_events, holds_memory
        self._counter, self._loader, self._sources = StepCounter(), loader, sources
        settings = Settings.resolve({"savedir": savedir, "warmup_time": warmup_time, "log_interval": log_interval})
        place = Rank(rank, rank, world_size)
        self.gpu_number = rank if gpu_number is None else gpu_number
        self._begins_s, self._killed_at, self._outcome = begins_s, killed_at, outcome
        call_id = f"call-{begins_s:010.3f}"
        config = SamplerConfig(
            settings, place, JobIdentity(job_id), call_id, pid or os.getpid(), "", read_gpus=False, subject=subject
        )
        host = SimpleNamespace(read=lambda: job.host_at(self.now), is_trainer_stopped=False)
        host.io_bytes, host.reserved_MiB = lambda: 0, lambda: job.reserved_MiB_at(self.now)
        host.node = SimpleNamespace(energy_J=None)
        host.idle_cores = SimpleNamespace(look=lambda: job.idle_cores)
        with (
            mock.patch.object(recorder_module, "time", SimpleNamespace(monotonic=lambda: self.now)),
            mock.patch("itwin_profile.backends.host.HostSource", return_value=host),
        ):
            self._measure(recorder_module.Recorder(config, lambda text: self.warnings.append((self.now - START, text))))
        self.recording = open_recording(f"{savedir}/{job_id}")
        if checks:
            is_whole_job = world_size == 1 and len(self.recording.calls) == 1 and killed_at > job.end
            has_true_sensors = not faults.keys() - {"lost"}
            edge_J = _EDGE_S * job.card.default_limit_watts
            truth = JobTruth(job.true_J if has_true_sensors else None, outcome == "returned", edge_J=edge_J)
            check_rules(self.summary, truth if is_whole_job else None)

    @cached_property
    def summary(self):
        return summarize(self.recording)

    @property
    def gpu(self):
        return next(gpu for gpu in self.summary.gpus if gpu.uuid == f"GPU-{self.gpu_number}")

    def lateness(self):
        return 1e-4 + self._late_s * self._random.random() ** 4

    def _measure(self, recorder):
        devices = recorder.devices = _Devices(self, recorder.event_log)
        devices.poll()
        self.now = START
        recorder.begin(Begin(START, UNIX_START + self._begins_s))
        self._slot, self._sample_due, self._sampled_at, self._updated_at = START, START, START, START
        due, update_due, end = START, START + 1, self.job.end
        self.job.add(10.0), self.job.idle_s.subtract({HOST.cause: 10.0})
        self.job.end = end
        while (at := min(devices.due, due, update_due)) < end:
            if at >= self._killed_at:
                recorder.writer.close()
                return
            self.now = max(self.now, self._frozen[1] if self._frozen[0] <= at < self._frozen[1] else at)
            if at == devices.due:
                devices.poll()
            elif at == update_due:
                sent_at = self.now if self._is_suspended else at
                recorder.observe(self._update(recorder.heartbeat(False).wants_dense_samples, sent_at))
                update_due = math.floor(sent_at) + 1
            else:
                due = recorder.advance() + 1e-4
        self.now = max(self.now, end)
        recorder.observe(self._update(False, self.now))
        recorder.end(end, self._outcome)
        self.closing_line = recorder.brief()

    def _update(self, is_dense, sent_at):
        samples, now = [], min(sent_at, self.job.end)
        while (at := self._sample_due) < now:
            samples.append(StackSample(at, at - self._sampled_at, self.job.site_at(at)))
            period_s = sample_period_s(at - START, is_dense)
            self._sampled_at, self._sample_due = at, self._slot + self._random.uniform(0, period_s)
            self._slot += period_s
        ended = [span for span in self.job.spans if self._updated_at < span.end <= now]
        running = [span._replace(end=now) for span in self.job.spans if span.start <= now < span.end]
        tallies, self._updated_at = {}, now
        for span in (span for span in self.job.spans if span.end <= now):
            count, seconds = tallies.get(span.path, (0, 0.0))
            tallies[span.path] = (count + 1, seconds + span.end - span.start)
        counter = self._counter
        steps = list(takewhile(lambda step: step[0] <= now, self.job.steps[counter.steps :]))
        with mock.patch.object(steps_module, "monotonic", (at for at, _ in steps).__next__):
            for _, counts in steps:
                counter.add(*counts)
        progress = Progress(counter.steps, counter.samples, counter.tokens, counter.last_step_at, tallies)
        progress.ended, progress.running = ended, running
        progress.first_steps = counter.first[:]
        progress.record = StepRecord(step_bins=dict(counter.bins), loader=self._loader, **self.job.record)
        progress.long_step, progress.step_sizes = counter.take_long_step(), self.job.step_sizes
        if counter.steps > FIRST_STEPS:
            progress.steady_end = counter.last
            if self._has_events:
                progress.record.gpu_times = self.job.loading_between(counter.first[-1].at, counter.last_step_at)
        return Update(now, progress, samples, self._snapshot, [], sources=self._sources)


def draw_card(seed):
    """A card of any shape: periods, windows, noise, the cost of a read, and what a read hides from the counter."""
    draw = random.Random(seed)

    def spread(low, high):
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    period_s, util_period_s = spread(0.01, 1), spread(0.05, 1)
    return Card(
        draw.uniform(30, 130),
        draw.uniform(250, 700),
        period_s,
        period_s * draw.uniform(0.2, 1),
        util_period_s,
        util_period_s * draw.choice([1, 1, draw.uniform(0.4, 2)]),
        draw.choice([0, 0.02, draw.uniform(0, 0.06)]),
        draw.choice([0, 0, spread(1e-4, 0.01)]),
        draw.choice([0, spread(0.001, 0.05)]),
    )


def draw_steps(card, seed, counts=None):
    """30 s of steps of 20 to 600 ms, whose host work is hidden behind queued kernels wholly, partly or not at all."""
    draw = random.Random(seed)
    scale_s, parts = math.exp(draw.uniform(math.log(0.02), math.log(0.6))), []
    for site in (LOADING, AUGMENT, FORWARD, BACKWARD, SAVING):
        seconds = scale_s * draw.uniform(0.05, 0.5)
        if site in (AUGMENT, SAVING) and draw.random() < 0.5:
            continue
        if site.activity == "compute":
            parts.append((seconds, draw.choice([1, draw.uniform(0.3, 1)]), site))
        else:
            hidden = draw.choice([0, 0, 1, draw.random()])
            parts += [(seconds * hidden + 1e-6, 1, site), (seconds * (1 - hidden) + 1e-6, 0, site)]
    return Job(card).repeat(30, *parts, seed=seed, jitter=draw.choice([0.01, 0.1, 0.3]), counts=counts)
