"""Which of a machine's GPUs a trainer uses."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from itwin_profile.backends.base import Device, GPUBackend
from itwin_profile.messages import TorchDevice


def guess_device(visible: Sequence[Device], local_rank: int) -> Device:
    """The usual choice. It wraps around, which also covers a launcher that shows each rank one GPU."""
    return visible[local_rank % len(visible)]


def match_torch_device(wanted: TorchDevice, visible: Sequence[Device], others: Sequence[Device]) -> Device | None:
    """By UUID, else PCI address, else position: old releases of torch tell only the last."""
    devices = [*visible, *others]
    if wanted.uuid:
        names = {_bare(wanted.uuid), _rocm_serial(wanted.uuid)}
        for device in devices:
            if names & {_bare(device.uuid), _bare(device.instance_uuid or "")} - {""}:
                return device
    at_position = visible[wanted.ordinal] if wanted.ordinal < len(visible) else None
    if wanted.pci and not (at_position and at_position.pci == wanted.pci):
        return next((device for device in devices if device.pci == wanted.pci), at_position)
    return at_position


def devices_running(backend: GPUBackend, devices: Sequence[Device], pids: Collection[int]) -> list[Device]:
    return [device for device in devices if any(pid in pids for pid in listed_pids(backend, device))]


def listed_pids(backend: GPUBackend, device: Device) -> list[int]:
    with suppress(Exception):  # Many drivers and containers keep no list.
        return list(backend.processes(device))
    return []


def _rocm_serial(uuid: str) -> str:
    """ROCm's torch makes a UUID of the 16 ASCII characters of the GPU's serial number."""
    try:
        return bytes.fromhex(uuid.replace("-", "")).decode("ascii").lower()
    except ValueError:
        return ""


def strangers(listed: Collection[int], own: Collection[int], visible: Collection[int], job_processes: int) -> list[int]:
    """The processes on a GPU that are not this job's.

    In a container the driver lists the host's process ids, which are not `visible` here. Unless the job is
    listed under its own ids, up to `job_processes` of those may be its own.
    """
    others = [pid for pid in listed if pid not in own]
    hidden = [pid for pid in others if pid not in visible]
    if len(others) == len(listed) and len(hidden) <= job_processes:
        return [pid for pid in others if pid in visible]
    return others


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
