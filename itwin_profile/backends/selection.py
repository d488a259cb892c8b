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
        for device in devices:
            if _bare(wanted.uuid) in (_bare(device.uuid), _bare(device.instance_uuid or "")):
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


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
