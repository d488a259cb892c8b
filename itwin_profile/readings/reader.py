"""The helper process that asks the driver, so that a driver's crash or hang is not the user's."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from itwin_profile.backends.base import Device, GPUBackend, Sensor, probe
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import guess_device, match_torch_device
from itwin_profile.children import exit_now, follow_parent
from itwin_profile.errors import NoGPUError
from itwin_profile.messages import TorchDevice
from itwin_profile.readings.snapshots import DeviceSnapshot, ProcessSnapshot
from itwin_profile.redaction import describe
from itwin_profile.settings import Settings
from itwin_profile.units import BYTES_PER_MIB

IDLE_EXIT_S = 120.0
_COUNTER_PERIOD_S = 1.0  # A loop may ask at every step, and on some cards each read lowers the counter.
_counters: dict[str, tuple[float, float | None]] = {}  # by UUID: when it was read, and its joules


class Question(NamedTuple):
    local_rank: int
    torch_devices: list[TorchDevice]
    only_in_use: bool


class Answer(NamedTuple):
    devices: list[DeviceSnapshot]
    processes: list[ProcessSnapshot]
    problem: str | None = None


def serve(descriptor: int, settings: Settings, parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    follow_parent(parent_pid)
    connection, backend = Connection(descriptor), None
    with suppress(EOFError, OSError):
        while connection.poll(IDLE_EXIT_S):
            question = connection.recv()
            try:
                backend = backend or open_backend(settings)
                answer = _answer(backend, question)
            except NoGPUError as error:
                answer = Answer([], [], f"no GPU found ({error})")
            except Exception as error:
                answer = Answer([], [], f"the GPUs cannot be read ({describe(error)})")
            connection.send(answer)
    exit_now()


def _answer(backend: GPUBackend, question: Question) -> Answer:
    if not (visible := backend.visible_devices()):
        return Answer([], [], "no GPU is visible to this process")
    listed: dict[Device, dict[int, float | None]] = {}
    for device in visible if not (question.only_in_use and question.torch_devices) else ():
        with suppress(Exception):  # Many drivers and containers keep no list.
            listed[device] = backend.processes(device)
    by_torch = (match_torch_device(each, visible, backend.all_devices()) for each in question.torch_devices)
    in_use = list(filter(None, by_torch)) or [device for device, pids in listed.items() if os.getppid() in pids]
    in_use = in_use or [guess_device(visible, question.local_rank)]
    devices = [
        _device(backend, device, ordinal, device in in_use, with_counter=not question.only_in_use)
        for ordinal, device in enumerate(dict.fromkeys([*visible, *in_use]))
        if device.uuid and (device in in_use or not question.only_in_use)
    ]
    if question.only_in_use:
        return Answer(devices, [])
    return Answer(devices, [_process(pid, device, MiB) for device in listed for pid, MiB in listed[device].items()])


def _device(backend: GPUBackend, device: Device, ordinal: int, in_use: bool, with_counter: bool) -> DeviceSnapshot:
    def read(sensor: Sensor) -> float | None:
        return probe({}, sensor.value, backend.read_sensor, device, sensor)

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
