"""The GPUs that this rank uses: a guess at first, corrected once the trainer shows which they are."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from itwin_profile.backends.base import Device, GPUBackend, Sensor, probe
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import devices_running, guess_device, listed_pids, match_torch_device, strangers
from itwin_profile.errors import NoGPUError
from itwin_profile.messages import Assignment, TorchDevice
from itwin_profile.recording.usage import DeviceProfile
from itwin_profile.redaction import describe
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.poller import DevicePoller
from itwin_profile.sampler.diary import Diary

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_RETRY_S = 2.0
_LAST_UPDATE_WAIT_S = 0.4


class Fleet:
    """Its thread opens the driver and watches who runs on which GPU. `resume` holds a dead sampler's totals."""

    def __init__(
        self,
        assignment: Assignment,
        diary: Diary,
        trainer_pids: Callable[[], set[int]],
        resume: dict[int, EnergyTotals],
        profile: dict[str, Any],
    ) -> None:
        self._profile = profile
        self.is_ready = threading.Event()
        self.is_simulated = False
        self._assignment, self._diary, self._trainer_pids = assignment, diary, trainer_pids
        self._lock = threading.RLock()
        self._backend: GPUBackend | None = None
        self._visible: list[Device] = []
        self._devices: list[Device] = []  # the visible ones first; a device's number is its position here
        self._pollers: dict[int, DevicePoller] = {}
        self._baselines = dict(resume)
        self._histories = {number: self._new_history(number) for number in resume}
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
    def histories(self) -> list[DeviceHistory]:
        with self._lock:
            return [self._histories[number] for number in sorted(self._histories)]

    @property
    def driver_silent_s(self) -> float:
        if not self.is_ready.is_set():
            return time.monotonic() - self._started_at
        with self._lock:
            return max((poller.silent_s for poller in self._pollers.values()), default=0.0)

    def follow_torch(self, torch_devices: list[TorchDevice]) -> None:
        with self._lock:
            self._torch_devices = torch_devices
            others = self._devices[len(self._visible) :]
            matches = (match_torch_device(each, self._visible, others) for each in torch_devices)
            self._confirm([device for device in matches if device and device.uuid])

    def begin(self, at: float) -> None:
        self._mark(at)

    def finalize(self, at: float) -> None:
        """Stop reading, once the sensors have updated after the call's end at `at`."""
        deadline = time.monotonic() + _LAST_UPDATE_WAIT_S
        self.is_ready.wait(_LAST_UPDATE_WAIT_S)
        self._stopping.set()
        for poller in self._mark(at):
            poller.finalize(at, deadline)

    def _mark(self, at: float) -> list[DevicePoller]:
        with self._lock:
            pollers = list(self._pollers.values())
        for poller in pollers:
            poller.mark(at)
        return pollers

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
                counter_J = _read(backend, device, Sensor.COUNTER)
                self._baselines[number] = EnergyTotals(time.monotonic(), counter_J=counter_J)
        with self._lock:
            self._backend, self._visible, self._devices = backend, visible, devices
            self.is_simulated = backend.simulated
            for number in list(self._histories) or [visible.index(guess)]:
                self._watch(number)
            self.follow_torch(self._torch_devices)
            pollers = list(self._pollers.values())
        if doubt and not self._confirmed:
            self._diary.incident(
                "guess", f"measuring {guess.name} {guess.uuid} is a guess until CUDA is up: {doubt}", warn=True
            )
        for poller in pollers:
            poller.has_read.wait()
        return True

    def _survey(self, backend: GPUBackend) -> None:
        own_pids = self._trainer_pids() | {os.getpid()}
        if not self._torch_devices:  # torch knows better: a rank often leaves an idle context on GPU 0.
            candidates = self._devices if backend.order_doubt() else self._visible
            found = devices_running(backend, [device for device in candidates if device.uuid], own_pids)
            with self._lock:
                self._confirm(found)
        for number, device in enumerate(self._devices):
            if number in self._pollers:
                pids = listed_pids(backend, device)
                visible_pids = list(filter(_is_visible, pids))
                # Each rank on this machine may have left a context on the GPU.
                if others := strangers(
                    pids, own_pids, visible_pids, min(self._assignment.rank.world_size, len(self._visible))
                ):
                    self._diary.neighbours(number, others)
            elif number < len(self._visible) and number not in self._seen_busy and device.uuid:
                if _read(backend, device, Sensor.UTILIZATION) == 0 and not listed_pids(backend, device):
                    self._diary.unused(device, _read(backend, device, Sensor.POWER), is_idle=True)
                else:
                    self._seen_busy.add(number)
                    self._diary.unused(device, None, is_idle=False)

    def _confirm(self, devices: list[Device]) -> None:
        numbers = {self._devices.index(device) for device in devices}
        if numbers <= self._confirmed:
            return
        self._confirmed |= numbers
        for number in set(self._pollers) - self._confirmed:
            self._pollers.pop(number).stop()
            with (history := self._histories.pop(number)).lock:
                first = history.energy.totals_at(0.0)
            self._baselines[number] = first or EnergyTotals(time.monotonic())
            self._diary.dropped(number)
        for number in sorted(numbers):
            self._watch(number)

    def _watch(self, number: int) -> None:
        assert self._backend is not None
        device = self._devices[number]
        if number not in self._pollers:
            sensors = {_sensor(poller.device) for poller in self._pollers.values() if poller.reads_power}
            reads_power = _sensor(device) not in sensors
            if not reads_power:
                self._baselines.pop(number, None)
            history = self._histories.setdefault(number, self._new_history(number, device.power_limit_W))
            self._pollers[number] = DevicePoller(
                self._backend,
                device,
                history,
                lambda problems: self._diary.problems(number, device, problems),
                reads_power,
            )
        self._diary.device(number, _facts(device), is_confirmed=number in self._confirmed)

    def _new_history(self, number: int, power_limit_W: float | None = None) -> DeviceHistory:
        def on_incident(kind: str, message: str) -> None:
            self._diary.incident(kind, message, number, warn=kind == "counter_stuck")

        return DeviceHistory(
            number,
            on_incident,
            power_limit_W,
            self._baselines.get(number),
            DeviceProfile.from_profile(self._profile, number),
        )


def _read(backend: GPUBackend, device: Device, sensor: Sensor) -> float | None:
    return probe({}, sensor.value, backend.read_sensor, device, sensor)


def _is_visible(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _sensor(device: Device) -> str:
    return device.sensor_uuid or device.uuid


def _facts(device: Device) -> dict[str, Any]:
    return {each.name: getattr(device, each.name) for each in fields(device) if each.name != "handle"}
