"""Which of a machine's GPUs a rank uses, as a pure function of the evidence."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from itwin_profile.backends.base import Device
from itwin_profile.common.ranks import Rank

# A context that nobody meant to make, as `torch.load` or a collective makes on GPU 0, holds no more than this.
MAX_STRAY_TORCH_MIB = 64
_MAX_STRAY_CONTEXT_MIB = 1024


class TorchDevice(NamedTuple):
    """A device on which torch holds memory. Older releases give neither UUID nor PCI address."""

    ordinal: int
    uuid: str | None
    pci: tuple[int, int, int] | None
    reserved_MiB: float = math.inf


class Selection(NamedTuple):
    """A rank's GPUs, and whether evidence shows them to be its own."""

    devices: list[Device]
    is_confirmed: bool


def default_ordinal(local_rank: int, gpu_count: int) -> int:
    """The usual choice. It wraps around, which also covers a launcher that shows each rank one GPU."""
    return local_rank % gpu_count


def select_devices(
    rank: Rank,
    visible: Sequence[Device],
    hidden: Sequence[Device] = (),
    torch_devices: Sequence[TorchDevice] = (),
    contexts_MiB: Mapping[Device, float | None] = {},
) -> Selection:
    """Those on which torch holds memory; else those on which the driver lists the trainer; else the default.

    `hidden` are the machine's other GPUs: where the order is uncertain, torch may name one of them.
    """
    default = visible[default_ordinal(rank.local_rank, len(visible))]
    matches = (
        (match_torch_device(torch_device, visible, hidden), torch_device.reserved_MiB) for torch_device in torch_devices
    )
    held, stray_MiB = {device: MiB for device, MiB in matches if device and device.uuid}, MAX_STRAY_TORCH_MIB
    if not torch_devices:
        held, stray_MiB = {device: MiB or math.inf for device, MiB in contexts_MiB.items()}, _MAX_STRAY_CONTEXT_MIB
    first_is_anothers = rank.world_size > 1 and default != visible[0]
    if first_is_anothers and (default in held or held.get(visible[0], math.inf) <= stray_MiB):
        held.pop(visible[0], None)
    used = [device for device, MiB in held.items() if MiB > stray_MiB] or list(held)
    return Selection(used or [default], bool(used))


def with_childrens_devices(own: Selection, contexts_MiB: Mapping[Device, float | None]) -> Selection:
    """Adds the GPUs on which the trainer's children have more than a stray context. torch tells only of its own."""
    used = [device for device, MiB in contexts_MiB.items() if (MiB or math.inf) > _MAX_STRAY_CONTEXT_MIB]
    return own._replace(devices=list(dict.fromkeys([*own.devices, *used])))


def select_for_tree(
    rank: Rank, visible: Sequence[Device], contexts_MiB: Mapping[Device, float | None], taken: Collection[Device]
) -> Selection:
    """For a tree of processes: where the driver lists any; else all visible GPUs that no other process has `taken`."""
    if contexts_MiB or rank.world_size > 1:
        return select_devices(rank, visible, contexts_MiB=contexts_MiB)
    return Selection([device for device in visible if device.uuid and device not in taken] or [visible[0]], False)


def match_torch_device(wanted: TorchDevice, visible: Sequence[Device], others: Sequence[Device]) -> Device | None:
    """By UUID, else PCI address, else position: old releases of torch tell only the last."""
    devices = [*visible, *others]
    if wanted.uuid:
        names = {bare_uuid(wanted.uuid), _rocm_serial(wanted.uuid)}
        for device in devices:
            if names & {bare_uuid(device.uuid), bare_uuid(device.instance_uuid or "")} - {""}:
                return device
    at_position = visible[wanted.ordinal] if wanted.ordinal < len(visible) else None
    if wanted.pci and not (at_position and at_position.pci == wanted.pci):
        return next((device for device in devices if device.pci == wanted.pci), at_position)
    return at_position


def _rocm_serial(uuid: str) -> str:
    """ROCm's torch makes a UUID of the 16 ASCII characters of the GPU's serial number."""
    try:
        return bytes.fromhex(uuid.replace("-", "")).decode("ascii").lower()
    except ValueError:
        return ""


def foreign_pids(
    listed: Collection[int], own: Collection[int], visible: Collection[int], job_processes: int
) -> list[int]:
    """The processes on a GPU that are not this job's.

    In a container the driver lists the host's process ids, which are not `visible` here. Unless the job is
    listed under its own ids, up to `job_processes` of those may be its own.
    """
    others = [pid for pid in listed if pid not in own]
    hidden = [pid for pid in others if pid not in visible]
    if len(others) == len(listed) and len(hidden) <= job_processes:
        return [pid for pid in others if pid in visible]
    return others


def bare_uuid(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")
