"""The thread that reads one GPU. A driver call that hangs holds up this thread alone."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from itwin_profile.backends.base import Device, GPUBackend, Sensor, Status, probe
from itwin_profile.common.log import log_error
from itwin_profile.common.redaction import describe
from itwin_profile.common.threads import Wakeup
from itwin_profile.recording.endings import GPU_FAULT
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import RawReading, SensorSchedule

OnPass = Callable[[list[RawReading]], None]
_SPARSE_PERIOD_S = 0.8  # under the pause that counts as a gap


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
        self.is_sparse = False  # True while other samplers read the GPU
        self.has_read = threading.Event()
        self._backend, self._on_problems, self._on_pass = backend, on_problems, on_pass
        history.default_power_limit_W = device.default_power_limit_W
        self._schedule = SensorSchedule(history, reads_power)
        self._problems: dict[str, str] = {}
        self._faults: set[str] = set()  # of the last reading
        self._reported: set[str] = set()
        self._wake = Wakeup()
        self._unobserved: list[tuple[float, list[RawReading]]] = []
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
        self.is_sparse = False
        self._wake.set()

    def end(self, at: float, deadline: float) -> None:
        """Wait until `deadline` at most for the update after `at`, and complete the history."""
        with self.history.lock:
            self.history.lock.wait_for(lambda: self._schedule.has_passed(at), max(deadline - time.monotonic(), 0))
            self.stop()
            self._observe()  # The driver may hang in a later pass.
            self._schedule.close(at)

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._is_stopped:
            with self.history.lock:
                sensors = self._schedule.due(now := time.monotonic())
                later = [] if self.is_sparse else self._schedule.routine_passes(now)
            passes = self._unobserved = [self._read_all(sensors)]
            for at in later:
                if self._wake.wait_until(at) or any(reading.value is None for reading in passes[-1][1]):
                    break
                passes.append(self._read_all(sensors))
            with self.history.lock:
                if self._is_stopped:
                    return
                self._observe()
                due = self._schedule.next_read_at()
            for _, readings in passes if self._on_pass else ():
                self._on_pass(readings)  # type: ignore[misc]
            self._read_status_if_due()
            self.has_read.set()
            self._wake.wait_until(max(due, now + _SPARSE_PERIOD_S) if self.is_sparse else due)

    def _observe(self) -> None:
        passes, self._unobserved = self._unobserved[:], []
        for began_at, readings in passes:
            self._schedule.observe(began_at, readings)

    def _read_all(self, sensors: list[Sensor]) -> tuple[float, list[RawReading]]:
        began_at, readings = time.monotonic(), [self._read(sensor) for sensor in sensors]
        self._answered_at = time.monotonic()
        if readings and readings[0].value is not None:
            self.history.heard_at = self._answered_at
        return began_at, readings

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
        for fault in sorted(set(status.faults) - self._faults):
            self.history.on_incident(GPU_FAULT, f"the driver reported {fault}")
        self._faults = set(status.faults)
        problems = {**self._problems, **status.problems}
        if news := {sensor: reason for sensor, reason in problems.items() if sensor not in self._reported}:
            self._on_problems(news)
        self._reported = set(problems)
