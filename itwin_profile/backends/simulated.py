"""Made-up readings, so that someone with no GPU can see the charts. Never chosen unless asked for."""

import math
import socket
import time
from typing import Any

from itwin_profile.backends.base import Device, GPUBackend, Reading, Status, Throttle

_GPUS = 8
_MEAN_W = 300.0
_SWING_W = 120.0
_PERIOD_S = 12.0


def _angle(index: int) -> float:
    return math.tau * time.monotonic() / _PERIOD_S + index


class SimulatedBackend(GPUBackend):
    """Eight GPUs whose load rises and falls by itself, whatever the trainer does."""

    simulated = True

    @property
    def man_lib(self) -> None:
        return None

    @property
    def man_type(self) -> str:
        return "simulated"

    def get_visible_gpu_ids(self) -> list[int]:
        return list(range(_GPUS))

    def get_handle_by_id(self, gpu_id: int) -> int:
        return gpu_id

    def get_handle_by_uuid(self, gpu_uuid: str) -> Any:
        return {device.uuid: device.handle for device in self.visible_devices()}[gpu_uuid]

    def get_gpu_utilization(self, handle: int) -> float:
        return 70 + 25 * math.sin(_angle(handle))

    def get_gpu_power_usage(self, handle: int) -> float:
        return _MEAN_W + _SWING_W * math.sin(_angle(handle))

    def visible_devices(self) -> list[Device]:
        host = socket.gethostname()
        return [Device(f"SIMULATED-{host}-{index}", "Simulated GPU", index, index) for index in range(_GPUS)]

    def read(self, device: Device) -> Reading:
        reading = super().read(device)
        swing_J = _SWING_W * _PERIOD_S / math.tau * (1 - math.cos(_angle(device.index)))
        reading.energy_J = _MEAN_W * time.monotonic() + swing_J
        return reading

    def read_status(self, device: Device) -> Status:
        power_W = self.get_gpu_power_usage(device.index)
        return Status(power_W, 12_000.0, 35 + power_W / 12, 1_800.0, Throttle.NONE)
