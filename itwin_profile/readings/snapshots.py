"""What `take_snapshots` returns. None is a missing reading."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostSnapshot:
    """The whole machine."""

    hostname: str
    cpu_utilization_percent: float | None  # of all cores, since the last snapshot
    memory_used_MiB: float
    memory_total_MiB: float


@dataclass(frozen=True)
class DeviceSnapshot:
    index: int  # the driver's
    ordinal: int  # as in cuda:<ordinal>
    uuid: str
    name: str
    in_use: bool  # by the calling process, as far as can be told
    simulated: bool
    power_W: float | None
    power_limit_W: float | None
    utilization_percent: float | None
    energy_counter_J: float | None
    memory_used_MiB: float | None
    memory_total_MiB: float | None
    temperature_C: float | None
    sm_clock_MHz: float | None
    throttled: bool | None


@dataclass(frozen=True)
class ProcessSnapshot:
    """One process on one GPU. A process of another container shows only its id and GPU memory."""

    pid: int
    gpu_uuid: str
    gpu_memory_MiB: float | None
    name: str | None = None
    username: str | None = None
    host_memory_MiB: float | None = None


@dataclass(frozen=True)
class Snapshot:
    host: HostSnapshot
    devices: list[DeviceSnapshot]
    processes: list[ProcessSnapshot]
    problem: str | None = None  # why there are no devices
