"""The GPUs that this rank uses: a guess at first, corrected once the trainer shows which they are."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from itwin_profile.backends.base import Device, GPUBackend
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import devices_running, guess_device, listed_pids, match_torch_device
from itwin_profile.errors import NoGPUError
from itwin_profile.messages import Assignment, TorchDevice
from itwin_profile.redaction import describe
from itwin_profile.sampler.diary import Diary
from itwin_profile.sampler.energy import Totals
from itwin_profile.sampler.gauge import Gauge
from itwin_profile.sampler.watcher import Watcher

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_RETRY_S = 2.0


class Fleet:
    """Its thread opens the driver and watches who runs on which GPU. `resume` holds a dead sampler's totals."""

    def __init__(
        self, assignment: Assignment, diary: Diary, trainer_pids: Callable[[], set[int]], resume: dict[int, Totals]
    ) -> None:
        self.is_ready = threading.Event()
        self.is_simulated = False
        self._assignment, self._diary, self._trainer_pids = assignment, diary, trainer_pids
        self._lock = threading.RLock()
        self._backend: GPUBackend | None = None
        self._visible: list[Device] = []
        self._devices: list[Device] = []  # the visible ones first; a device's number is its position here
        self._watchers: dict[int, Watcher] = {}
        self._baselines = dict(resume)
        self._gauges = {number: self._new_gauge(number) for number in resume}
        self._confirmed: set[int] = set()
        self._torch_devices: list[TorchDevice] = []
        self._seen_busy: set[int] = set()
        self._started_at = time.monotonic()
        self._stopping = threading.Event()
        if assignment.read_gpus:
            threading.Thread(target=self._run, name="itwin-profile-fleet", daemon=True).start()
        else:
            self.is_ready.set()

    @property
    def gauges(self) -> list[Gauge]:
        with self._lock:
            return [self._gauges[number] for number in sorted(self._gauges)]

    @property
    def driver_silent_s(self) -> float:
        if not self.is_ready.is_set():
            return time.monotonic() - self._started_at
        with self._lock:
            return max((watcher.silent_s for watcher in self._watchers.values()), default=0.0)

    def follow_torch(self, torch_devices: list[TorchDevice]) -> None:
        with self._lock:
            self._torch_devices = torch_devices
            others = self._devices[len(self._visible) :]
            matches = (match_torch_device(each, self._visible, others) for each in torch_devices)
            self._confirm([device for device in matches if device and device.uuid])

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            for watcher in self._watchers.values():
                watcher.stop()

    def _run(self) -> None:
        try:
            while not self._open() and not self._stopping.wait(_RETRY_S):
                self.is_ready.set()
        except NoGPUError as error:
            self._diary.no_gpu(str(error))
        except Exception as error:
            self._diary.no_gpu(describe(error))
        self.is_ready.set()
        while self._backend is not None and not self._stopping.is_set():
            with suppress(Exception):
                self._survey(self._backend)
            self._stopping.wait(min(max((time.monotonic() - self._started_at) / 4, 0.25), 5.0))

    def _open(self) -> bool:
        """False while the rank's GPU does not answer."""
        backend = open_backend(self._assignment.settings)
        if not (visible := backend.visible_devices()):
            chosen = [f"{name}={os.environ[name]!r}" for name in _VISIBILITY_VARIABLES if name in os.environ]
            raise NoGPUError(f"{backend.man_type} shows none to this process" + "".join(f", {each}" for each in chosen))
        guess = guess_device(visible, self._assignment.rank.local_rank)
        if not guess.uuid:
            self._diary.incident("sensor", f"{guess.name} does not answer; trying again", warn=True)
            backend.close()
            return False
        devices = visible + [device for device in backend.all_devices() if device not in visible]
        self._diary.backend(backend)
        doubt = backend.order_doubt()
        # So that a GPU which turns out to be the trainer's counts from the start of the call.
        for number, device in enumerate(devices if doubt else visible):
            if device != guess and device.uuid and number not in self._baselines:
                self._baselines[number] = Totals(time.monotonic(), counter_J=backend.read(device).energy_J)
        with self._lock:
            self._backend, self._visible, self._devices = backend, visible, devices
            self.is_simulated = backend.simulated
            for number in list(self._gauges) or [visible.index(guess)]:
                self._watch(number)
            self.follow_torch(self._torch_devices)
            watchers = list(self._watchers.values())
        if doubt and not self._confirmed:
            self._diary.incident(
                "guess", f"measuring {guess.name} {guess.uuid} is a guess until CUDA is up: {doubt}", warn=True
            )
        for watcher in watchers:
            watcher.has_read.wait()
        return True

    def _survey(self, backend: GPUBackend) -> None:
        own_pids = self._trainer_pids() | {os.getpid()}
        if not self._torch_devices:  # torch knows better: a rank often leaves an idle context on GPU 0.
            candidates = self._devices if backend.order_doubt() else self._visible
            found = devices_running(backend, [device for device in candidates if device.uuid], own_pids)
            with self._lock:
                self._confirm(found)
        for number, device in enumerate(self._devices):
            if number in self._watchers:
                pids = listed_pids(backend, device)
                # In a container the driver lists the host's process ids, and one of those is the trainer.
                unrecognised = 1 if self._torch_devices and own_pids.isdisjoint(pids) else 0
                if len(others := [pid for pid in pids if pid not in own_pids]) > unrecognised:
                    self._diary.neighbours(number, others)
            elif number < len(self._visible) and number not in self._seen_busy and device.uuid:
                reading = backend.read(device)
                is_idle = reading.utilization_percent == 0 and not listed_pids(backend, device)
                if is_idle:
                    self._diary.unused(device, reading.power_W, is_idle=True)
                else:
                    self._seen_busy.add(number)
                    self._diary.unused(device, None, is_idle=False)

    def _confirm(self, devices: list[Device]) -> None:
        numbers = {self._devices.index(device) for device in devices}
        if numbers <= self._confirmed:
            return
        self._confirmed |= numbers
        for number in set(self._watchers) - self._confirmed:
            self._watchers.pop(number).stop()
            with (gauge := self._gauges.pop(number)).lock:
                first = gauge.energy.totals_at(0.0)
            self._baselines[number] = first or Totals(time.monotonic())
            self._diary.dropped(number)
        for number in sorted(numbers):
            self._watch(number)

    def _watch(self, number: int) -> None:
        assert self._backend is not None
        device = self._devices[number]
        if number not in self._watchers:
            sensors = {_sensor(watcher.device) for watcher in self._watchers.values() if watcher.reads_power}
            reads_power = _sensor(device) not in sensors
            if not reads_power:
                self._baselines.pop(number, None)
            gauge = self._gauges.setdefault(number, self._new_gauge(number, device.power_limit_W))
            self._watchers[number] = Watcher(
                self._backend,
                device,
                gauge,
                lambda problems: self._diary.problems(number, device, problems),
                reads_power,
            )
        self._diary.device(number, _facts(device), is_confirmed=number in self._confirmed)

    def _new_gauge(self, number: int, power_limit_W: float | None = None) -> Gauge:
        def on_incident(kind: str, message: str) -> None:
            self._diary.incident(kind, message, number, warn=kind == "counter_stuck")

        return Gauge(number, on_incident, power_limit_W, self._baselines.get(number))


def _sensor(device: Device) -> str:
    return device.sensor_uuid or device.uuid


def _facts(device: Device) -> dict[str, Any]:
    return {each.name: getattr(device, each.name) for each in fields(device) if each.name != "handle"}
