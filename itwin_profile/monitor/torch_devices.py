"""Asks torch which GPUs it uses, without importing it or starting CUDA."""

import sys
from typing import Any

from itwin_profile.backends.selection import MAX_STRAY_TORCH_MIB, TorchDevice
from itwin_profile.backends.visibility import visibility
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.units import BYTES_PER_MIB


def started_cuda() -> Any:
    """`torch.cuda` once the program has started it, and else None. ROCm's torch has the same module."""
    is_initialized = getattr(getattr(sys.modules.get("torch"), "cuda", None), "is_initialized", None)
    return sys.modules["torch"].cuda if is_initialized and is_initialized() else None


def reserved_MiB(cuda: Any) -> dict[int, float]:
    """The memory that torch holds, for each device on which it holds any.

    These are its allocator's own statistics, so asking calls no CUDA and makes no context.
    """
    sizes = {ordinal: cuda.memory_reserved(ordinal) for ordinal in range(cuda.device_count())}
    return {ordinal: size / BYTES_PER_MIB for ordinal, size in sizes.items() if size}


class TorchDevices:
    """The devices on which torch has held memory during the call, and the variables that chose the visible ones."""

    def __init__(self) -> None:
        self.visibility = visibility()
        self._found: dict[int, TorchDevice] = {}
        self._has_started = False

    def look(self) -> list[TorchDevice]:
        with suppress_and_log("torch does not tell its devices"):  # It may be half imported, or its driver broken.
            if not self._has_started:  # CUDA reads the variables only as it starts.
                self.visibility = visibility()
            if cuda := started_cuda():
                self._has_started = True
                self._look_at_devices(cuda)
        return list(self._found.values())

    def memory_MiB(self) -> tuple[float, float] | None:
        """The most that torch has had in tensors, and what it has reserved now, on the device where that is most."""
        with suppress_and_log("torch does not tell its memory"):
            if self._found and (cuda := started_cuda()):
                stats = cuda.memory_stats_as_nested_dict(
                    max(self._found.values(), key=lambda device: device.reserved_MiB).ordinal
                )
                return stats["allocated_bytes"]["all"]["peak"] / BYTES_PER_MIB, stats["reserved_bytes"]["all"][
                    "current"
                ] / BYTES_PER_MIB
        return None

    def _look_at_devices(self, cuda: Any) -> None:
        for ordinal in range(cuda.device_count()):
            known_MiB = self._found[ordinal].reserved_MiB if ordinal in self._found else 0
            if known_MiB > MAX_STRAY_TORCH_MIB:
                continue
            held_MiB = cuda.memory_reserved(ordinal) / BYTES_PER_MIB
            if held_MiB > known_MiB:
                self._found[ordinal] = _describe(cuda, ordinal, held_MiB)


def _describe(cuda: Any, ordinal: int, held_MiB: float) -> TorchDevice:
    properties = cuda.get_device_properties(ordinal)  # torch has kept them since its start.
    uuid = getattr(properties, "uuid", None)
    pci: Any = tuple(getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device"))
    return TorchDevice(ordinal, None if uuid is None else str(uuid), None if None in pci else pci, held_MiB)
