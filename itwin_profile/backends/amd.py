"""AMD GPUs, through amdsmi."""

import io
import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

from itwin_profile.backends.base import (
    Device,
    GPUBackend,
    Reading,
    Sensor,
    Status,
    Throttle,
    is_lowered,
    parse_pci,
    probe,
)
from itwin_profile.backends.visibility import rocm_visible
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.errors import NoGPUError

_NO_READING = (0xFFFF, 0xFFFFFFFF, 0xFFFFFFFFFFFFFFFF)
_WHERE_AMDSMI_IS = "ROCm has its own in share/amd_smi, so set ROCM_PATH to where ROCm is"
_TWO_DIE_CARD = re.compile(r"^(?!.*MI210).*(MI2[05]0|Aldebaran)", re.IGNORECASE)  # The MI210 has one.
_DIES_SHARE = "the two dies of this card share one power sensor"
_PARTITIONS_SHARE = "partitions of one socket share its power sensor"
# From the MI300 on, the firmware counts the time that each limit held the clock down.
_RESIDENCY_COUNTERS = {
    "ppt_residency_acc": Throttle.POWER,
    "socket_thm_residency_acc": Throttle.HEAT,
    "hbm_thm_residency_acc": Throttle.HEAT,
    "vr_thm_residency_acc": Throttle.HEAT,
    "prochot_residency_acc": Throttle.HEAT,
}


class _Handles(NamedTuple):
    """The driver's handles for one device."""

    own: Any
    sensor: Any  # the die or partition that reports the power
    partition: int | None = None  # set where the driver gives each partition's activity


def _rocm_bindings() -> list[str]:
    """The folders in which ROCm keeps an amdsmi that matches its library. PyPI's stops at ROCm 7.0."""
    wheel = find_spec("_rocm_sdk_core")
    roots = [*((wheel and wheel.submodule_search_locations) or ()), os.environ.get("ROCM_PATH") or "/opt/rocm"]
    folders = [os.path.join(root, "share", "amd_smi") for root in roots]
    return [folder for folder in folders if os.path.isdir(os.path.join(folder, "amdsmi"))]


@cache
def _import_amdsmi() -> Any:
    """Without a matching ROCm, the import prints to stdout and raises KeyError, OSError or AttributeError."""
    search_path = sys.path[:]
    sys.path[:0] = _rocm_bindings()
    try:
        with redirect_stdout(io.StringIO()):
            import amdsmi
    except ModuleNotFoundError as error:
        raise NoGPUError(f"amdsmi is not installed; {_WHERE_AMDSMI_IS}") from error
    except Exception as error:
        raise NoGPUError(f"amdsmi cannot load a ROCm library that matches it; {_WHERE_AMDSMI_IS}") from error
    finally:
        sys.path[:] = search_path
    return amdsmi


def _number(answer: Mapping[str, Any], *keys: str) -> float:
    """The first of `keys` that holds a reading. Releases differ in their keys, and in how they say "none"."""
    for key in keys:
        if isinstance(value := answer.get(key), int | float) and value not in _NO_READING:
            return float(value)
    raise LookupError("not reported by this GPU")


class AMDBackend(GPUBackend):
    """AMD GPUs, through amdsmi."""

    def __init__(self) -> None:
        amdsmi = self.man_lib
        try:
            amdsmi.amdsmi_init()
        except Exception as error:
            raise NoGPUError(" ".join(str(error).split())) from error
        self._residencies: dict[str, dict[str, float]] = {}

    @property
    def man_lib(self) -> Any:
        return _import_amdsmi()

    @property
    def man_type(self) -> str:
        return "amd"

    def get_visible_gpu_ids(self) -> list[int]:
        return [device.index for device in self.visible_devices()]

    def get_handle_by_id(self, gpu_id: int) -> Any:
        return self.man_lib.amdsmi_get_processor_handles()[gpu_id]

    def get_handle_by_uuid(self, gpu_uuid: str) -> Any:
        for device in self._devices:
            if gpu_uuid in (device.uuid, device.instance_uuid):
                return device.handle.own
        raise NoGPUError(f"no AMD GPU has the UUID {gpu_uuid}")

    def get_gpu_utilization(self, handle: Any) -> float:
        return _number(self.man_lib.amdsmi_get_gpu_activity(handle), "gfx_activity")

    def get_gpu_power_usage(self, handle: Any) -> float:
        return self._power_W(handle, "average_socket_power", "current_socket_power")

    def all_devices(self) -> list[Device]:
        return self._devices

    def visible_devices(self) -> list[Device]:
        ordered = self._in_hip_order or self._devices
        uuids = [device.instance_uuid or "" for device in ordered]
        return [ordered[position] for position in rocm_visible(os.environ, uuids)]

    def order_doubt(self) -> str | None:
        if self._in_hip_order or len(self._devices) < 2:
            return None
        return "amdsmi does not tell HIP's order of the GPUs (it does from ROCm 6.3)"

    def driver_version(self) -> str | None:
        answers = (self._ask("amdsmi_get_gpu_driver_info", device.handle.own) for device in self._devices)
        return next((str(answer["driver_version"]) for answer in answers if answer), None)

    def read(self, device: Device) -> Reading:
        sensor, reading = device.handle.sensor, Reading()
        problems = reading.problems
        reading.energy_J = probe(problems, "energy counter", self._energy_J, sensor)
        reading.power_W = probe(
            problems, "power", self._power_W, sensor, "current_socket_power", "average_socket_power"
        )
        reading.utilization_percent = probe(problems, "utilization", self._utilization_percent, device.handle)
        return reading

    def read_sensor(self, device: Device, sensor: Sensor) -> float:
        handles = device.handle
        if sensor is Sensor.UTILIZATION:
            return self._utilization_percent(handles)
        if sensor is Sensor.INSTANT_POWER:
            return _number(self._power_info(handles.sensor), "current_socket_power")
        return self._energy_J(handles.sensor) if sensor is Sensor.COUNTER else self.get_gpu_power_usage(handles.sensor)

    def read_status(self, device: Device) -> Status:
        (own, sensor, _), status = device.handle, Status()
        problems = status.problems
        status.average_power_W = probe({}, "power", self.get_gpu_power_usage, sensor)
        status.memory_used_MiB = probe(problems, "memory", self._memory_used_MiB, own)
        status.temperature_C = probe(problems, "temperature", self._temperature_C, own)
        status.sm_clock_MHz = probe(problems, "clock", self._clock_MHz, own)
        status.throttle = probe(problems, "throttling", self._throttle, device)
        status.faults = self._faults(device)
        if self.settings.extra_metrics:
            status.dram_activity_percent = probe(
                problems, "DRAM activity", lambda: _number(self.man_lib.amdsmi_get_gpu_activity(own), "umc_activity")
            )
        return status

    def processes(self, device: Device) -> dict[int, float | None]:
        running = self.man_lib.amdsmi_get_gpu_process_list(device.handle.own)
        memory_bytes = {process["pid"]: process["memory_usage"]["vram_mem"] for process in running}
        # The list also has processes that only opened the driver, such as monitors.
        return {pid: used / BYTES_PER_MIB for pid, used in memory_bytes.items() if used}

    def close(self) -> None:
        with suppress(self.man_lib.AmdSmiException):
            self.man_lib.amdsmi_shut_down()

    def _faults(self, device: Device) -> list[str]:
        """The driver resets a GPU that has hung or has an uncorrectable error, and tells only a subscriber."""
        smi = self.man_lib
        if device.uuid not in self._reset_events:
            self._reset_events[device.uuid] = None
            with suppress_and_log("the driver tells no resets"):
                kinds = [smi.AmdSmiEvtNotificationType.GPU_PRE_RESET]
                self._reset_events[device.uuid] = smi.AmdSmiEventReader(device.handle.own, kinds)
        with suppress(smi.AmdSmiException):  # It says that there is no event.
            if (reader := self._reset_events[device.uuid]) and reader.read(0):
                return ["a reset of the GPU"]
        return []

    @cached_property
    def _reset_events(self) -> dict[str, Any]:
        """None for a GPU that tells none."""
        return {}

    @cached_property
    def _devices(self) -> list[Device]:
        devices = [self._describe(*each) for each in enumerate(self.man_lib.amdsmi_get_processor_handles())]
        for device in list(devices):
            siblings = [other for other in devices if device.pci and other.pci == device.pci]
            if len(siblings) > 1:
                devices[device.index] = self._as_partition(device, siblings)
            elif _TWO_DIE_CARD.search(device.name):
                devices[device.index] = self._as_die(device, devices[device.index - 1] if device.index else None)
        return devices

    def _as_partition(self, device: Device, partitions: list[Device]) -> Device:
        """The first partition of a socket holds the metrics of them all."""
        first, position = partitions[0], [partition.index for partition in partitions].index(device.index)
        handles, shared = _Handles(device.handle.own, first.handle.own, position), _PARTITIONS_SHARE
        if probe({}, "utilization", self._utilization_percent, handles) is None:
            handles, shared = handles._replace(partition=None), f"{shared}, and this driver gives only its utilisation"
        if not position:
            return replace(device, handle=handles, shared=shared)
        uuid = f"{device.uuid}/{device.index}" if device.uuid == first.uuid else device.uuid  # They may repeat it.
        return replace(device, uuid=uuid, handle=handles, sensor_uuid=first.uuid, shared=shared)

    def _as_die(self, device: Device, previous: Device | None) -> Device:
        """The first die of a card reports the power of both. Slurm may show a job either die without the other."""
        if previous and previous.shared == _DIES_SHARE and self._has_power(previous) and not self._has_power(device):
            handles = _Handles(device.handle.own, previous.handle.own)
            return replace(device, handle=handles, sensor_uuid=previous.uuid, shared=_DIES_SHARE)
        return replace(device, shared=_DIES_SHARE)

    def _has_power(self, device: Device) -> bool:
        return probe({}, "power", self.get_gpu_power_usage, device.handle.own) is not None

    def _describe(self, index: int, handle: Any) -> Device:
        pci = self._ask("amdsmi_get_gpu_device_bdf", handle)
        asic = self._ask("amdsmi_get_gpu_asic_info", handle) or {}
        serial = str(asic.get("asic_serial", "")).lower().removeprefix("0x")
        limit_W, default_limit_W = self._limits_W(handle)
        return Device(
            self._ask("amdsmi_get_gpu_device_uuid", handle) or (f"{socket.gethostname()}-{pci}" if pci else ""),
            asic.get("market_name", "AMD GPU"),
            index,
            _Handles(handle, handle),
            parse_pci(pci) if pci else None,
            instance_uuid=(self._ask("amdsmi_get_gpu_enumeration_info", handle) or {}).get("hip_uuid", f"GPU-{serial}"),
            power_limit_W=limit_W,
            memory_total_MiB=probe({}, "memory", _number, self._ask("amdsmi_get_gpu_vram_usage", handle), "vram_total"),
            default_power_limit_W=default_limit_W,
        )

    def _limits_W(self, handle: Any) -> list[float | None]:
        """The power limit, and its default. amdsmi gives microwatts from 6.1.2, and watts before."""
        answer = self._ask("amdsmi_get_power_cap_info", handle)
        limits = [probe({}, "limit", _number, answer, key) for key in ("power_cap", "default_power_cap")]
        return [limit / 1e6 if limit and limit > 1e4 else limit for limit in limits]

    @cached_property
    def _in_hip_order(self) -> list[Device]:
        """Empty where the driver does not tell."""
        for call, key in (("amdsmi_get_gpu_enumeration_info", "hip_id"), ("amdsmi_get_gpu_kfd_info", "node_id")):
            places = [probe({}, key, _number, self._ask(call, device.handle.own), key) for device in self._devices]
            if None not in places and len(set(places)) == len(places):
                return sorted(self._devices, key=lambda device: places[device.index] or 0)
        return []

    def _ask(self, call: str, handle: Any) -> Any:
        """None where this release lacks the call, or this GPU the answer."""
        try:
            return getattr(self.man_lib, call)(handle)
        except (AttributeError, UnicodeError, self.man_lib.AmdSmiException):
            return None

    def _power_W(self, handle: Any, *keys: str) -> float:
        return _number(self._power_info(handle), *keys, "socket_power")

    def _power_info(self, handle: Any) -> dict[str, Any]:
        # A running GPU never draws nothing: zero is how the second die of a card says "none".
        return {key: value for key, value in self.man_lib.amdsmi_get_power_info(handle).items() if value}

    def _utilization_percent(self, handles: _Handles) -> float:
        if handles.partition is None:
            return self.get_gpu_utilization(handles.own)
        by_partition = self.man_lib.amdsmi_get_gpu_metrics_info(handles.sensor)["xcp_stats.gfx_busy_inst"]
        if not (percents := [partition for partition in by_partition[handles.partition] if isinstance(partition, int)]):
            raise LookupError("not reported for this partition")
        return sum(percents) / len(percents)  # one for each of its compute dies

    def _energy_J(self, handle: Any) -> float:
        answer = self.man_lib.amdsmi_get_energy_count(handle)
        return _number(answer, "energy_accumulator", "power") * _number(answer, "counter_resolution") / 1e6

    def _memory_used_MiB(self, handle: Any) -> float:
        return _number(self.man_lib.amdsmi_get_gpu_vram_usage(handle), "vram_used")

    def _temperature_C(self, handle: Any) -> float:
        amdsmi = self.man_lib
        sensors, current = amdsmi.AmdSmiTemperatureType, amdsmi.AmdSmiTemperatureMetric.CURRENT
        try:
            celsius = amdsmi.amdsmi_get_temp_metric(handle, sensors.HOTSPOT, current)
        except amdsmi.AmdSmiException:
            celsius = amdsmi.amdsmi_get_temp_metric(handle, sensors.EDGE, current)
        return _number({"celsius": celsius}, "celsius")

    def _clock_MHz(self, handle: Any) -> float:
        return _number(self.man_lib.amdsmi_get_clock_info(handle, self.man_lib.AmdSmiClkType.GFX), "clk", "cur_clk")

    def _throttle(self, device: Device) -> int:
        # amdsmi_get_violation_status gives the same, but sleeps for 100 ms to do it.
        metrics = self.man_lib.amdsmi_get_gpu_metrics_info(device.handle.sensor)
        now = {
            key: value for key in _RESIDENCY_COUNTERS if (value := probe({}, key, _number, metrics, key)) is not None
        }
        if not now:
            # Older cards set one flag for every limit, the default power limit included.
            if _number(metrics, "throttle_status"):
                if is_lowered(*self._limits_W(device.handle.sensor)):
                    return Throttle.POWER
                raise LookupError("this GPU does not tell which limit it has reached")
            return Throttle.NONE
        before, self._residencies[device.uuid] = self._residencies.get(device.uuid, now), now
        kinds = {_RESIDENCY_COUNTERS[key] for key in now if now[key] > before.get(key, now[key])}
        if Throttle.POWER in kinds and not is_lowered(*self._limits_W(device.handle.sensor)):
            kinds.remove(Throttle.POWER)
        return sum(kinds)
