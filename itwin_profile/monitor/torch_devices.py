"""Asks torch which GPUs it uses, without importing it or starting CUDA."""

import sys

from itwin_profile.backends.selection import MAX_STRAY_TORCH_MIB, TorchDevice
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.units import BYTES_PER_MIB


class TorchDevices:
    """The devices on which torch has held memory during the call."""

    def __init__(self) -> None:
        self._found: dict[int, TorchDevice] = {}

    def look(self) -> list[TorchDevice]:
        if (cuda := getattr(sys.modules.get("torch"), "cuda", None)) is None:
            return []
        with suppress_and_log("torch does not tell its devices"):  # It may be half imported, or its driver broken.
            for ordinal in range(cuda.device_count()) if cuda.is_initialized() else ():
                # The allocator's own statistics: asking makes no context on the device.
                known_MiB = self._found[ordinal].reserved_MiB if ordinal in self._found else 0
                if (
                    known_MiB <= MAX_STRAY_TORCH_MIB
                    and (MiB := cuda.memory_reserved(ordinal) / BYTES_PER_MIB) > known_MiB
                ):
                    properties = cuda.get_device_properties(ordinal)
                    uuid = getattr(properties, "uuid", None)
                    pci = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
                    self._found[ordinal] = TorchDevice(
                        ordinal,
                        None if uuid is None else str(uuid),
                        None if None in pci else tuple(pci),  # type: ignore[arg-type]
                        MiB,
                    )
        return list(self._found.values())
