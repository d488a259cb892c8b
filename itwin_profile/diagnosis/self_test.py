"""Runs a known pattern of load and idleness on a real GPU, and checks what the product makes of it."""

import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from statistics import median
from typing import Protocol

from itwin_profile.analysis.results import Summary
from itwin_profile.backends.base import Reading
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import match_torch_device
from itwin_profile.diagnosis.checks import Check
from itwin_profile.errors import ProfileError, import_extra
from itwin_profile.messages import TorchDevice
from itwin_profile.monitor import GPUMonitor
from itwin_profile.phases import phase
from itwin_profile.settings import Settings
from itwin_profile.supervision.torch_devices import TorchDevices
from itwin_profile.units import format_duration, format_energy, format_percent

_SECTION = "Self-test"
_BUSY_S, _IDLE_S = 2.5, 2.0  # Each is longer than the longest window of a sensor.
_POLLING_S = 3.0


class Load(Protocol):
    @property
    def device(self) -> TorchDevice: ...

    def work(self, seconds: float) -> None:
        """Keep the GPU busy, and return when it is idle again."""


class TorchLoad:
    def __init__(self) -> None:
        self._torch = torch = import_extra("torch", "torch")
        if not torch.cuda.is_available():
            raise ProfileError("the self-test needs a GPU that torch can use, and torch sees none")
        self._matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
        self.work(0.2)
        self.device = TorchDevices().look()[0]

    def work(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for _ in range(20):
                self._matrix @ self._matrix
            self._torch.cuda.synchronize()


def planted_stall() -> None:
    time.sleep(_IDLE_S)


def run_self_test(settings: Settings, load: Load, cycles: int = 6) -> Iterator[Check]:
    backend = open_backend(settings)
    device = match_torch_device(load.device, backend.visible_devices(), backend.all_devices())
    if device is None:
        raise ProfileError(f"the driver does not list torch's GPU ({load.device.uuid})")
    flicker = threading.Thread(target=_flicker, args=(load,), daemon=True)
    flicker.start()
    readings = []
    while flicker.is_alive():
        asked_at = time.monotonic()
        reading = backend.read(device)
        readings.append((asked_at, time.monotonic() - asked_at, reading))
        time.sleep(0.002)
    backend.close()
    yield from _describe_sensors(readings)

    with GPUMonitor(**{**asdict(settings), "warmup_time": 0, "idle_causes": True}) as monitor:
        for _ in range(cycles):
            with phase("load"):
                load.work(_BUSY_S)
            with phase("stall"):
                planted_stall()
    yield from _judge(monitor.summary, device.uuid, cycles)
    yield Check(_SECTION, True, f"the recording is in {monitor.job_folder}")


def _flicker(load: Load) -> None:
    """A sensor's updates show only while its value changes."""
    end = time.monotonic() + _POLLING_S
    while time.monotonic() < end:
        load.work(0.07)
        time.sleep(0.06)


def _describe_sensors(readings: list[tuple[float, float, Reading]]) -> Iterator[Check]:
    for name, field in (("energy counter", "energy_J"), ("power", "power_W"), ("utilisation", "utilization_percent")):
        changes = [at for (_, _, old), (at, _, new) in pairwise(readings) if getattr(old, field) != getattr(new, field)]
        if len(changes) < 2:
            yield Check(_SECTION, None, f"the {name} was not seen to update")
        else:
            period_s = median(later - earlier for earlier, later in pairwise(changes))
            yield Check(_SECTION, True, f"the {name} updates every {format_duration(period_s)}")
    yield Check(_SECTION, True, f"a reading takes {1e3 * median(cost_s for _, cost_s, _ in readings):.2f} ms")


def _judge(summary: Summary, torch_uuid: str, cycles: int) -> Iterator[Check]:
    measured = [gpu.uuid for gpu in summary.gpus]
    busy, idle = (next(each for each in summary.phases if each.name == name) for name in ("load", "stall"))
    yield Check(
        _SECTION, measured == [torch_uuid], f"measured {', '.join(measured) or 'no GPU'}; torch uses {torch_uuid}"
    )
    follows = (busy.gpu_utilization_percent or 0) > (idle.gpu_utilization_percent or 0) + 30
    percents = [format_percent(each.gpu_utilization_percent) for each in (busy, idle)]
    yield Check(_SECTION, follows, f"utilisation was {percents[0]} under load and {percents[1]} in the stalls")
    for gpu in summary.gpus:
        if gpu.power_sensor_energy_J is None:
            yield Check(_SECTION, None, f"no counter to compare with the power; the energy is {gpu.energy_method}")
        else:
            energies = f"{format_energy(gpu.energy_J)}, and integrated power {format_energy(gpu.power_sensor_energy_J)}"
            yield Check(_SECTION, not gpu.sensors_disagree, f"the counter gives {energies}")
    found_s = sum(cause.seconds for cause in summary.idle[:1] if cause.cause == planted_stall.__name__)
    text = f"found {found_s:.1f} s of the {cycles * _IDLE_S:.0f} s of idleness planted in {planted_stall.__name__}"
    yield Check(_SECTION, abs(found_s / (cycles * _IDLE_S) - 1) < 0.3, text)
