"""The interface of a source of GPU readings."""

import enum
import math
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from itwin_profile.common.log import log_error, suppress_and_log
from itwin_profile.settings import Settings

PciAddress = tuple[int, int, int]  # domain, bus, device
EXPORTER_PERIOD_S = 30.0  # between dcgm-exporter's updates, by default


class Throttle(enum.IntFlag):
    """Why a GPU's clock is held down. Running at the default power limit is normal, and sets no bit."""

    NONE = 0
    POWER = 1  # a power limit below the default
    HEAT = 2
    OTHER = 4
    BRAKE = 8  # the power supply has told the board to slow down


class Sensor(str, enum.Enum):
    """A sensor that the sampler reads on its own schedule. The value is its name in messages."""

    COUNTER = "energy counter"
    POWER = "power"  # the driver's usual reading: the mean of a second on most cards, instantaneous on some
    INSTANT_POWER = "instant power"
    UTILIZATION = "utilization"


@dataclass(frozen=True)
class Device:
    """One GPU, or the part of one that a process sees."""

    uuid: str  # of the physical GPU, also for a MIG instance; empty while the GPU does not answer
    name: str
    index: int  # the driver's
    handle: Any = field(default=None, compare=False)
    pci: PciAddress | None = None
    instance_uuid: str | None = None  # what CUDA or HIP calls the device: a MIG instance, or HIP's own UUID
    sensor_uuid: str | None = None  # the GPU that reports this one's power, where that is another
    shared: str | None = None  # why the power is not this device's alone
    power_limit_W: float | None = None
    memory_total_MiB: float | None = None
    default_power_limit_W: float | None = None
    max_sm_clock_MHz: float | None = None

    @classmethod
    def unreadable(cls, index: int, reason: str) -> "Device":
        """A GPU that does not answer keeps its place, or those after it would be taken for their neighbours."""
        return cls("", f"GPU {index} ({reason})", index)


@dataclass
class Reading:
    """The sensors that are read as fast as they update. None is a missing reading, explained in `problems`."""

    energy_J: float | None = None  # a counter, from any origin
    power_W: float | None = None  # as nearly instantaneous as the driver offers
    utilization_percent: float | None = None
    problems: dict[str, str] = field(default_factory=dict)


@dataclass
class Status:
    """The sensors that are read once a second, or once per interval if that is shorter."""

    average_power_W: float | None = None
    memory_used_MiB: float | None = None
    temperature_C: float | None = None
    sm_clock_MHz: float | None = None
    throttle: float | None = None  # Throttle bits
    sm_activity_percent: float | None = None
    tensor_activity_percent: float | None = None
    dram_activity_percent: float | None = None
    problems: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # of the hardware, since the last reading


class GPUBackend(ABC):
    """A source of readings. Its constructor raises `NoGPUError` if the source is not there.

    The abstract methods are itwinai's, and are enough for a plug-in. Override the others to offer more.
    """

    simulated = False  # True marks every run and summary as made up.
    settings = Settings()

    @classmethod
    def from_settings(cls, settings: Settings) -> "GPUBackend":
        backend = cls()
        backend.settings = settings
        return backend

    @property
    @abstractmethod
    def man_lib(self) -> Any:
        """The vendor's module."""

    @property
    @abstractmethod
    def man_type(self) -> str:
        """The vendor's name, such as "nvidia"."""

    @abstractmethod
    def get_visible_gpu_ids(self) -> list[int]:
        """The driver's indices of the GPUs that this process sees, in the order in which it sees them."""

    @abstractmethod
    def get_handle_by_id(self, gpu_id: int) -> Any: ...

    @abstractmethod
    def get_handle_by_uuid(self, gpu_uuid: str) -> Any: ...

    @abstractmethod
    def get_gpu_utilization(self, handle: Any) -> float:
        """In percent. Raises if there is no reading."""

    @abstractmethod
    def get_gpu_power_usage(self, handle: Any) -> float:
        """In watts. Raises if there is no reading."""

    def visible_devices(self) -> list[Device]:
        host = socket.gethostname()
        return [
            Device(f"{self.man_type}-{host}-{index}", f"{self.man_type} GPU", index, self.get_handle_by_id(index))
            for index in self.get_visible_gpu_ids()
        ]

    def all_devices(self) -> list[Device]:
        """Visible or not: where the order of GPUs is uncertain, the trainer's may be any of them."""
        return self.visible_devices()

    def order_doubt(self) -> str | None:
        """Why the order of `visible_devices` is only a guess, if it is."""
        return None

    def driver_version(self) -> str | None:
        return None

    def read(self, device: Device) -> Reading:
        reading = Reading()
        reading.power_W = probe(reading.problems, "power", self.get_gpu_power_usage, device.handle)
        reading.utilization_percent = probe(reading.problems, "utilization", self.get_gpu_utilization, device.handle)
        return reading

    def read_sensor(self, device: Device, sensor: Sensor) -> float | None:
        """One sensor's value, in joules, watts or percent. None if the source has no such sensor.

        It raises if the sensor fails. Override it where the driver can read one sensor without the others: on
        some cards, each read of the counter or of instant power is slow, and lowers the counter.
        """
        if sensor is Sensor.INSTANT_POWER:
            return None
        reading = self.read(device)
        if sensor.value in reading.problems:
            raise LookupError(reading.problems[sensor.value])
        return {
            Sensor.COUNTER: reading.energy_J,
            Sensor.POWER: reading.power_W,
            Sensor.UTILIZATION: reading.utilization_percent,
        }[sensor]

    def read_status(self, device: Device) -> Status:
        return Status()

    def processes(self, device: Device) -> dict[int, float | None]:
        """The processes that compute on the device: MiB of its memory by process id."""
        return {}

    def close(self) -> None:  # noqa: B027 - optional
        """Release the driver."""


def probe(problems: dict[str, str], sensor: str, read: Callable[..., Any], *arguments: Any) -> float | None:
    """One sensor's value, or None with the reason in `problems`. One bad sensor must not cost the others."""
    try:
        if (answer := read(*arguments)) is None:
            return None
        value = float(answer)
    except Exception as error:
        log_error(f"cannot read the {sensor}", error)
        problems[sensor] = " ".join(str(error).split()) or type(error).__name__
        return None
    if not 0 <= value < math.inf:
        problems[sensor] = f"the driver gave {value}"
        return None
    return value


def is_lowered(limit_W: float | None, default_limit_W: float | None) -> bool:
    """Whether someone has set a GPU's power limit below its default. Drivers round both."""
    return limit_W is not None and default_limit_W is not None and limit_W < 0.99 * default_limit_W


def parse_pci(address: str) -> PciAddress:
    """NVML writes 00000000:1A:00.0 where amdsmi writes 0000:1a:00.0."""
    domain, bus, device = address.split(".")[0].split(":")
    return int(domain, 16), int(bus, 16), int(device, 16)


def listed_processes(backend: GPUBackend, device: Device) -> dict[int, float | None]:
    """`GPUBackend.processes`, or nothing: many drivers and containers keep no list."""
    with suppress_and_log("the driver lists no processes"):
        return backend.processes(device)
    return {}


def read_or_none(backend: GPUBackend, device: Device, sensor: Sensor) -> float | None:
    return probe({}, sensor.value, backend.read_sensor, device, sensor)
