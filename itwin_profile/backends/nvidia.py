"""NVIDIA GPUs, through NVML."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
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
from itwin_profile.backends.nvidia_gpm import ActivityMeter, BusyMeter
from itwin_profile.backends.visibility import cuda_visible, cuda_visible_mig
from itwin_profile.common.log import log, suppress_and_log
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.errors import NoGPUError

_POWER_INSTANT_FIELD = 186
_LOST = "GPU is lost"  # NVML's words for a card that has fallen off the bus
_MAX_XIDS = 10  # at one reading
_PROGRAMS_XIDS = {13, 31, 43, 45, 68, 109}  # These come from a program's own errors, and not from a bad card.
_GPU_SCOPE = 0
_MODULE_SCOPE = 1
_MAX_POWER_OVER_LIMIT = 3  # A laptop's boost can double its default limit.
# The other reasons (idle, application clocks, sync boost, display, board and reliability limits) are a healthy GPU's.
_THROTTLE_REASONS = {Throttle.POWER: 0x4, Throttle.HEAT: 0x20 | 0x40, Throttle.BRAKE: 0x80, Throttle.OTHER: 0x8}


class _Handles(NamedTuple):
    """The driver's handles for one device."""

    board: Any
    instance: Any = None  # of a MIG instance, which has its own memory and nothing else

    @property
    def own(self) -> Any:
        return self.instance or self.board


def _without_spike(device: Device, power_W: float) -> float | None:
    """A laptop's GPU that wakes can report 590 to 750 W once."""
    limit_W = max(device.power_limit_W or 0, device.default_power_limit_W or 0)
    if limit_W and power_W > _MAX_POWER_OVER_LIMIT * limit_W:
        log.debug("left out a reading of %g W, at a power limit of %g W", power_W, limit_W)
        return None
    return power_W


class NvidiaBackend(GPUBackend):
    """NVIDIA GPUs, through NVML."""

    def __init__(self) -> None:
        try:
            self.man_lib.nvmlInit()
        except Exception as error:
            raise NoGPUError(str(error)) from error
        self._activity: dict[str, ActivityMeter] = {}
        self._busy: dict[Device, BusyMeter] = {}
        self._xid_events: dict[str, Any] = {}  # None for a GPU that tells none

    @property
    def man_lib(self) -> Any:
        import pynvml

        return pynvml

    @property
    def man_type(self) -> str:
        return "nvidia"

    def get_visible_gpu_ids(self) -> list[int]:
        return [device.index for device in self.visible_devices()]

    def get_handle_by_id(self, gpu_id: int) -> Any:
        return self.man_lib.nvmlDeviceGetHandleByIndex(gpu_id)

    def get_handle_by_uuid(self, gpu_uuid: str) -> Any:
        return self.man_lib.nvmlDeviceGetHandleByUUID(gpu_uuid)

    def get_gpu_utilization(self, handle: Any) -> float:
        return float(self.man_lib.nvmlDeviceGetUtilizationRates(handle).gpu)

    def get_gpu_power_usage(self, handle: Any) -> float:
        return float(self.man_lib.nvmlDeviceGetPowerUsage(handle) / 1e3)

    def all_devices(self) -> list[Device]:
        boards = [board for board in self._boards if board.handle]
        return boards + [instance for board in boards if board.shared for instance in self._instances(board)]

    def visible_devices(self) -> list[Device]:
        value = os.environ.get("CUDA_VISIBLE_DEVICES")
        if wanted := cuda_visible_mig(value):
            matches = [device for device in self.all_devices() if self._is_instance(device, wanted)]
            return matches if len(matches) == 1 else []
        return [self._boards[position] for position in cuda_visible(value, [board.uuid for board in self._boards])]

    def order_doubt(self) -> str | None:
        by_name = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip().startswith(("GPU-", "MIG-"))
        models = {board.name for board in self._boards if board.handle}
        if by_name or len(models) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return None
        return "this machine has mixed cards, which CUDA may order unlike the driver (set CUDA_DEVICE_ORDER=PCI_BUS_ID)"

    def driver_version(self) -> str | None:
        return self._text(self.man_lib.nvmlSystemGetDriverVersion)

    def read(self, device: Device) -> Reading:
        reading = Reading()
        problems = reading.problems
        reading.energy_J = probe(problems, "energy counter", self.read_sensor, device, Sensor.COUNTER)
        reading.power_W = probe({}, "power", self.read_sensor, device, Sensor.INSTANT_POWER)
        if reading.power_W is None:
            reading.power_W = probe(problems, "power", self.read_sensor, device, Sensor.POWER)
        reading.utilization_percent = probe(problems, "utilization", self.read_sensor, device, Sensor.UTILIZATION)
        return reading

    def read_sensor(self, device: Device, sensor: Sensor) -> float | None:
        handles = self._handles(device)
        if sensor is Sensor.COUNTER:
            return self._energy_J(handles.board)
        if sensor is Sensor.POWER:
            return _without_spike(device, self._power_W(handles.board))
        if sensor is Sensor.INSTANT_POWER:
            return _without_spike(device, self._instant_power_W(handles.board))
        if handles.instance and self.settings.extra_metrics:  # GPM may disturb DCGM, so it is only read on request.
            if device not in self._busy:
                self._busy[device] = BusyMeter(self.man_lib, *handles)
            return self._busy[device].read()
        return self.get_gpu_utilization(handles.board)

    def read_status(self, device: Device) -> Status:
        handles, status = self._handles(device), Status()
        problems, board = status.problems, handles.board
        status.average_power_W = probe({}, "power", lambda: _without_spike(device, self.get_gpu_power_usage(board)))
        status.memory_used_MiB = probe(problems, "memory", lambda: self._memory(handles.own).used / BYTES_PER_MIB)
        status.temperature_C = probe(problems, "temperature", self._temperature_C, board)
        status.sm_clock_MHz = probe(problems, "clock", self.man_lib.nvmlDeviceGetClockInfo, board, 1)
        status.throttle = probe(problems, "throttling", self._throttle, device)
        status.faults = self._faults(device)
        if any(_LOST in reason for reason in problems.values()):
            status.faults.append(f"that the {_LOST}")
        if self.settings.extra_metrics:
            self._read_activity(device, status)
        return status

    def processes(self, device: Device) -> dict[int, float | None]:
        running = self.man_lib.nvmlDeviceGetComputeRunningProcesses(self._handles(device).own)
        return {process.pid: process.usedGpuMemory and process.usedGpuMemory / BYTES_PER_MIB for process in running}

    def sample_buffers(self, device: Device) -> dict[str, Any]:
        """The driver's own recent samples, each with its age, and the cost of asking. Only the self-test reads them."""
        nvml, buffers = self.man_lib, {}
        for name, kind in {
            "utilization": nvml.NVML_GPU_UTILIZATION_SAMPLES,
            "power": nvml.NVML_TOTAL_POWER_SAMPLES,
        }.items():
            with suppress_and_log(f"the driver keeps no samples of {name}"):
                asked_at = time.time()
                _, samples = nvml.nvmlDeviceGetSamples(self._handles(device).board, kind, 0)
                buffers[name] = {
                    "cost_s": round(time.time() - asked_at, 6),
                    "ages_s": [round(asked_at - sample.timeStamp / 1e6, 4) for sample in samples],
                    "values": [sample.sampleValue.uiVal for sample in samples],
                }
        return buffers

    def close(self) -> None:
        with suppress(self.man_lib.NVMLError):
            for meter in self._activity.values():
                meter.close()
            for busy_meter in self._busy.values():
                busy_meter.close()
            self.man_lib.nvmlShutdown()

    @cached_property
    def _boards(self) -> list[Device]:
        nvml, boards = self.man_lib, []
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                boards.append(self._describe(index))
            except nvml.NVMLError_NoPermission:
                continue  # Closed by a device cgroup, so CUDA does not count it either.
            except nvml.NVMLError as error:
                boards.append(Device.unreadable(index, str(error)))
        return boards

    def _describe(self, index: int) -> Device:
        nvml, handle = self.man_lib, self.get_handle_by_id(index)
        address = self._text(lambda: nvml.nvmlDeviceGetPciInfo(handle).busId)
        is_partitioned = probe({}, "MIG", lambda: nvml.nvmlDeviceGetMigMode(handle)[0])
        return Device(
            self._text(nvml.nvmlDeviceGetUUID, handle) or f"{socket.gethostname()}-{address or index}",
            self._text(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            index,
            _Handles(handle),
            parse_pci(address) if address else None,
            shared="MIG: the power is that of the whole board" if is_partitioned else None,
            power_limit_W=self._limit_W(nvml.nvmlDeviceGetEnforcedPowerLimit, handle),
            memory_total_MiB=probe({}, "memory", lambda: self._memory(handle).total / BYTES_PER_MIB),
            default_power_limit_W=self._limit_W(nvml.nvmlDeviceGetPowerManagementDefaultLimit, handle),
            max_sm_clock_MHz=probe({}, "clock", nvml.nvmlDeviceGetMaxClockInfo, handle, 1),
        )

    def _text(self, query: Callable[..., Any], *arguments: Any) -> str | None:
        """A description that measuring can do without. Under WSL, a GPU's name may not be UTF-8."""
        try:
            text = query(*arguments)
            return text.decode() if isinstance(text, bytes) else str(text)  # Old bindings give bytes.
        except self.man_lib.NVMLError_GpuIsLost:
            raise
        except (self.man_lib.NVMLError, UnicodeError):
            return None

    def _limit_W(self, query: Callable[[Any], int], board: Any) -> float | None:
        return probe({}, "limit", lambda: query(board) / 1e3)

    def _instances(self, board: Device) -> Iterator[Device]:
        nvml, parent = self.man_lib, board.handle.board
        for slot in range(int(probe({}, "MIG", nvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0)):
            with suppress(nvml.NVMLError):  # An empty slot, or another tenant's.
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
                total_MiB = probe({}, "memory", lambda own: self._memory(own).total / BYTES_PER_MIB, handle)
                uuid = self._text(nvml.nvmlDeviceGetUUID, handle)
                yield replace(board, handle=_Handles(parent, handle), instance_uuid=uuid, memory_total_MiB=total_MiB)

    def _is_instance(self, device: Device, wanted: str) -> bool:
        """`wanted` is MIG-<uuid>, or MIG-GPU-<uuid>/<GPU instance>/<compute instance>."""
        if device.instance_uuid is None:
            return False
        if not wanted.startswith("MIG-GPU-"):
            return device.instance_uuid.startswith(wanted)
        board_uuid, *ids = wanted.removeprefix("MIG-").split("/")
        nvml, handle = self.man_lib, device.handle.instance
        own_ids = [str(nvml.nvmlDeviceGetGpuInstanceId(handle)), str(nvml.nvmlDeviceGetComputeInstanceId(handle))]
        return device.uuid.startswith(board_uuid) and ids == own_ids

    def _handles(self, device: Device) -> _Handles:
        handles: _Handles = device.handle or _Handles(self.get_handle_by_id(device.index))
        return handles

    def _energy_J(self, board: Any) -> float:
        return float(self.man_lib.nvmlDeviceGetTotalEnergyConsumption(board) / 1e3)

    def _power_W(self, board: Any) -> float:
        # Grace Hopper may offer only the power of the whole module.
        return float(
            self._first_of(lambda: self.get_gpu_power_usage(board), lambda: self._instant_power_W(board, _MODULE_SCOPE))
        )

    def _instant_power_W(self, board: Any, scope: int = _GPU_SCOPE) -> float:
        (answer,) = self.man_lib.nvmlDeviceGetFieldValues(board, [(_POWER_INSTANT_FIELD, scope)])
        if answer.nvmlReturn:
            raise self.man_lib.NVMLError(answer.nvmlReturn)
        return float(answer.value.uiVal / 1e3)

    def _memory(self, handle: Any) -> Any:
        read = self.man_lib.nvmlDeviceGetMemoryInfo  # Version 1 counts the driver's reservation as used.
        return self._first_of(lambda: read(handle, version=self.man_lib.nvmlMemory_v2), lambda: read(handle))

    def _temperature_C(self, board: Any) -> Any:
        nvml = self.man_lib
        return self._first_of(
            lambda: nvml.nvmlDeviceGetTemperatureV(board, 0), lambda: nvml.nvmlDeviceGetTemperature(board, 0)
        )

    def _throttle(self, device: Device) -> int:
        nvml, board = self.man_lib, self._handles(device).board
        reasons = self._first_of(
            lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(board),
            lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(board),
        )
        kinds = {kind for kind, bits in _THROTTLE_REASONS.items() if reasons & bits}
        # The limit is asked for each time, since an operator can change it while the job runs.
        if Throttle.POWER in kinds and not is_lowered(
            self._limit_W(nvml.nvmlDeviceGetEnforcedPowerLimit, board), device.default_power_limit_W
        ):
            kinds.remove(Throttle.POWER)
        return sum(kinds)

    def _faults(self, device: Device) -> list[str]:
        """The driver tells Xid errors only to a subscriber."""
        nvml, faults = self.man_lib, []
        if device.uuid not in self._xid_events:
            self._xid_events[device.uuid] = None
            with suppress_and_log("the driver tells no Xid errors"):
                events = nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(self._handles(device).board, nvml.nvmlEventTypeXidCriticalError, events)
                self._xid_events[device.uuid] = events
        with suppress(nvml.NVMLError):  # A timeout says that there is no more.
            for _ in range(_MAX_XIDS if self._xid_events[device.uuid] else 0):
                if (code := nvml.nvmlEventSetWait(self._xid_events[device.uuid], 0).eventData) not in _PROGRAMS_XIDS:
                    faults.append(f"Xid {code}")
        return faults

    def _first_of(self, *calls: Callable[[], Any]) -> Any:
        """Bindings and drivers of different ages offer different calls. The first failure is the one reported."""
        try:
            return calls[0]()
        except (self.man_lib.NVMLError, AttributeError):
            for call in calls[1:]:
                with suppress(self.man_lib.NVMLError, AttributeError):
                    return call()
            raise

    def _read_activity(self, device: Device, status: Status) -> None:
        key = device.instance_uuid or device.uuid
        try:
            if key not in self._activity:
                self._activity[key] = ActivityMeter(self.man_lib, *self._handles(device))
            activity = self._activity[key].read()
            status.sm_activity_percent, status.tensor_activity_percent, status.dram_activity_percent = activity
        except (self.man_lib.NVMLError, AttributeError) as error:
            status.problems["SM and tensor activity"] = f"{error} (GPM needs Hopper or later)"
