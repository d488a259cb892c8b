"""The thread that reads one GPU. A driver call that hangs holds up this thread alone."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from itwin_profile.backends.base import Device, GPUBackend, Reading, Status
from itwin_profile.redaction import describe
from itwin_profile.sampler.gauge import Gauge
from itwin_profile.sampler.update_clock import READ_PERIOD_S, UpdateClock


class Watcher:
    """With `reads_power` false, another watcher of this process has the power sensor that both GPUs share."""

    def __init__(
        self,
        backend: GPUBackend,
        device: Device,
        gauge: Gauge,
        on_problems: Callable[[dict[str, str]], None],
        reads_power: bool = True,
    ) -> None:
        self.device, self.gauge, self.reads_power = device, gauge, reads_power
        self.has_read = threading.Event()
        self._backend, self._on_problems = backend, on_problems
        self._known_problems: set[str] = set()
        self._is_stopped = False
        self._answered_at = time.monotonic()
        self._status_due = 0.0
        threading.Thread(target=self._run, name=f"itwin-profile-gpu{gauge.number}", daemon=True).start()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._answered_at

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        gauge, reading = self.gauge, self._read()
        clock = UpdateClock(self._answered_at)
        gauge.is_dating = reading.energy_J is not None
        gauge.add(self._answered_at, reading)
        self._read_status_if_due(reading)
        self.has_read.set()
        counter_J = reading.energy_J
        while not self._is_stopped:
            time.sleep(max(clock.next_read_at() - time.monotonic(), 0))
            reading = self._read()
            has_changed = None if reading.energy_J is None else reading.energy_J != counter_J
            at, counter_J = clock.observe(self._answered_at, has_changed), reading.energy_J
            if gauge.is_dating and not clock.is_searching:
                with gauge.lock:
                    gauge.energy.date_first_reading(clock.period_s or 0)
                    gauge.is_dating = False
            gauge.update_period_s = clock.period_s or READ_PERIOD_S
            if has_changed or at - gauge.read_at >= 1.1 * READ_PERIOD_S or not (clock.period_s or clock.is_searching):
                gauge.add(at, reading)
                self._read_status_if_due(reading)

    def _read(self) -> Reading:
        try:
            reading = self._backend.read(self.device)
        except Exception as error:
            reading = Reading(problems=dict.fromkeys(("power", "utilization"), describe(error)))
        self._answered_at = time.monotonic()
        return reading if self.reads_power else replace(reading, energy_J=None, power_W=None)

    def _read_status_if_due(self, reading: Reading) -> None:
        has_news = not reading.problems.keys() <= self._known_problems
        if not has_news and self._answered_at < self._status_due:
            return
        period_s = min(self._backend.settings.probing_interval, 1.0)
        self._status_due = max(self._status_due + period_s, self._answered_at + period_s / 2)
        try:
            status = self._backend.read_status(self.device)
        except Exception as error:
            status = Status(problems={"memory": describe(error)})
        self.gauge.add_status(status if self.reads_power else replace(status, average_power_W=None))
        problems = {**reading.problems, **status.problems}
        if news := {sensor: reason for sensor, reason in problems.items() if sensor not in self._known_problems}:
            self._on_problems(news)
        self._known_problems = set(problems)
