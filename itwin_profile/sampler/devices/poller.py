"""The thread that reads one GPU. A driver call that hangs holds up this thread alone."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from itwin_profile.backends.base import Device, GPUBackend, Sensor, Status, probe
from itwin_profile.common.log import log_error
from itwin_profile.common.redaction import describe
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import RawReading, SensorSchedule

OnPass = Callable[[list[RawReading]], None]


class DevicePoller:
    """Reads one GPU as its `SensorSchedule` says. `on_pass` gets the raw readings, for the self-test."""

    def __init__(
        self,
        backend: GPUBackend,
        device: Device,
        history: DeviceHistory,
        on_problems: Callable[[dict[str, str]], None],
        reads_power: bool = True,
        on_pass: OnPass | None = None,
    ) -> None:
        self.device, self.history, self.reads_power = device, history, reads_power
        self.has_read = threading.Event()
        self._backend, self._on_problems, self._on_pass = backend, on_problems, on_pass
        history.default_power_limit_W = device.default_power_limit_W
        self._schedule = SensorSchedule(history, reads_power)
        self._problems: dict[str, str] = {}
        self._reported: set[str] = set()
        self._wake = threading.Event()
        self._is_stopped = False
        self._answered_at = time.monotonic()
        self._status_due = 0.0
        threading.Thread(target=self._run, name=f"itwin-profile-gpu{history.number}", daemon=True).start()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._answered_at

    def mark(self, at: float) -> None:
        """Note the start or the end of the call."""
        with self.history.lock:
            self._schedule.mark(at)
        self._wake.set()

    def end(self, at: float, deadline: float) -> None:
        """Wait until `deadline` at most for the update after `at`, and complete the history."""
        with self.history.lock:
            self.history.lock.wait_for(lambda: self._schedule.has_passed(at), max(deadline - time.monotonic(), 0))
            self.stop()
            self._schedule.close(at)

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._is_stopped:
            with self.history.lock:
                sensors = self._schedule.due(now := time.monotonic())
            readings = [self._read(sensor) for sensor in sensors]
            self._answered_at = time.monotonic()
            with self.history.lock:
                if self._is_stopped:
                    return
                self._schedule.observe(now, readings)
                due = self._schedule.next_read_at()
            if self._on_pass:
                self._on_pass(readings)
            self._read_status_if_due()
            self.has_read.set()
            if self._wake.wait(due - time.monotonic()):
                self._wake.clear()

    def _read(self, sensor: Sensor) -> RawReading:
        self._problems.pop(sensor.value, None)
        problems = {} if sensor is Sensor.INSTANT_POWER else self._problems  # Nothing needs it.
        asked_at = time.monotonic()
        value = probe(problems, sensor.value, self._backend.read_sensor, self.device, sensor)
        return RawReading(sensor, asked_at, time.monotonic() - asked_at, value)

    def _read_status_if_due(self) -> None:
        if self._problems.keys() <= self._reported and self._answered_at < self._status_due:
            return
        period_s = min(self._backend.settings.probing_interval, 1.0)
        self._status_due = max(self._status_due + period_s, self._answered_at + period_s / 2)
        try:
            status = self._backend.read_status(self.device)
        except Exception as error:
            log_error("cannot read the GPU's status", error)
            status = Status(problems={"memory": describe(error)})
        self.history.add_status(time.monotonic(), status if self.reads_power else replace(status, average_power_W=None))
        problems = {**self._problems, **status.problems}
        if news := {sensor: reason for sensor, reason in problems.items() if sensor not in self._reported}:
            self._on_problems(news)
        self._reported = set(problems)
