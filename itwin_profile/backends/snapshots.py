"""Current readings as plain data, and the helper process that takes them, where a driver's crash does no harm."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from itwin_profile.backends.base import Device, GPUBackend, Sensor, listed_processes, read_or_none
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import TorchDevice, select_devices
from itwin_profile.common.log import log_error
from itwin_profile.common.processes import exit_now, follow_parent
from itwin_profile.common.ranks import Rank
from itwin_profile.common.redaction import describe
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.errors import NoGPUError
from itwin_profile.settings import Settings

IDLE_EXIT_S = 120.0
_COUNTER_PERIOD_S = 1.0  # A loop may ask at every step, and on some cards each read lowers the counter.
_counters: dict[str, tuple[float, float | None]] = {}  # by UUID: when it was read, and its joules


@dataclass(frozen=True)
class HostSnapshot:
    """The whole machine."""

    hostname: str
    cpu_utilization_percent: float | None  # of all cores, since the last snapshot
    memory_used_MiB: float
    memory_total_MiB: float


@dataclass(frozen=True)
class DeviceSnapshot:
    """One GPU. None is a missing reading."""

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
    """What `take_snapshots` returns."""

    host: HostSnapshot
    devices: list[DeviceSnapshot]
    processes: list[ProcessSnapshot]
    problem: str | None = None  # why there are no devices


class SnapshotRequest(NamedTuple):
    """What the user's process asks of the helper."""

    rank: Rank
    torch_devices: list[TorchDevice]
    only_in_use: bool


class SnapshotReply(NamedTuple):
    """The GPUs' part of a `Snapshot`."""

    devices: list[DeviceSnapshot]
    processes: list[ProcessSnapshot]
    problem: str | None = None


def serve(descriptor: int, settings: Settings, parent_pid: int) -> None:
    """The helper process's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    follow_parent(parent_pid)
    connection, backend = Connection(descriptor), None
    with suppress(EOFError, OSError):
        while connection.poll(IDLE_EXIT_S):
            request = connection.recv()
            try:
                backend = backend or open_backend(settings)
                answer = _answer(backend, request)
            except NoGPUError as error:
                answer = SnapshotReply([], [], f"no GPU found ({error})")
            except Exception as error:
                log_error("cannot take a snapshot", error)
                answer = SnapshotReply([], [], f"the GPUs cannot be read ({describe(error)})")
            connection.send(answer)
    exit_now()


def _answer(backend: GPUBackend, request: SnapshotRequest) -> SnapshotReply:
    if not (visible := backend.visible_devices()):
        return SnapshotReply([], [], "no GPU is visible to this process")
    needs_list = not (request.only_in_use and request.torch_devices)
    listed = {device: listed_processes(backend, device) for device in visible if needs_list}
    contexts_MiB = {device: pids[os.getppid()] for device, pids in listed.items() if os.getppid() in pids}
    in_use = select_devices(request.rank, visible, backend.all_devices(), request.torch_devices, contexts_MiB).devices
    devices = [
        _device(backend, device, ordinal, device in in_use, with_counter=not request.only_in_use)
        for ordinal, device in enumerate(dict.fromkeys([*visible, *in_use]))
        if device.uuid and (device in in_use or not request.only_in_use)
    ]
    if request.only_in_use:
        return SnapshotReply(devices, [])
    return SnapshotReply(
        devices, [_process(pid, device, MiB) for device in listed for pid, MiB in listed[device].items()]
    )


def _device(backend: GPUBackend, device: Device, ordinal: int, in_use: bool, with_counter: bool) -> DeviceSnapshot:
    read = partial(read_or_none, backend, device)
    status, now = backend.read_status(device), time.monotonic()
    if with_counter and (device.uuid not in _counters or now - _counters[device.uuid][0] >= _COUNTER_PERIOD_S):
        _counters[device.uuid] = (now, read(Sensor.COUNTER))
    return DeviceSnapshot(
        index=device.index,
        ordinal=ordinal,
        uuid=device.uuid,
        name=device.name,
        in_use=in_use,
        simulated=backend.simulated,
        power_W=read(Sensor.POWER) if status.average_power_W is None else status.average_power_W,
        power_limit_W=device.power_limit_W,
        utilization_percent=read(Sensor.UTILIZATION),
        energy_counter_J=_counters[device.uuid][1] if with_counter else None,
        memory_used_MiB=status.memory_used_MiB,
        memory_total_MiB=device.memory_total_MiB,
        temperature_C=status.temperature_C,
        sm_clock_MHz=status.sm_clock_MHz,
        throttled=None if status.throttle is None else bool(status.throttle),
    )


def _process(pid: int, device: Device, memory_MiB: float | None) -> ProcessSnapshot:
    snapshot = ProcessSnapshot(pid, device.uuid, memory_MiB)
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        host_MiB = process.memory_info().rss / BYTES_PER_MIB
        return replace(snapshot, name=process.name(), username=process.username(), host_memory_MiB=host_MiB)
    return snapshot
