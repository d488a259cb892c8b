"""Asks torch which GPUs it uses, without importing it or starting CUDA."""

import sys
from contextlib import suppress

from itwin_profile.messages import TorchDevice


class TorchDevices:
    """The devices on which torch has held memory during the call."""

    def __init__(self) -> None:
        self._found: dict[int, TorchDevice] = {}

    def look(self) -> list[TorchDevice]:
        with suppress(Exception):  # torch may be half imported, or its driver broken.
            cuda = sys.modules["torch"].cuda
            for ordinal in range(cuda.device_count()) if cuda.is_initialized() else ():
                # The allocator's own statistics: asking makes no context on the device.
                if ordinal not in self._found and cuda.memory_reserved(ordinal):
                    properties = cuda.get_device_properties(ordinal)
                    uuid = getattr(properties, "uuid", None)
                    pci = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
                    self._found[ordinal] = TorchDevice(
                        ordinal,
                        None if uuid is None else str(uuid),
                        None if None in pci else tuple(pci),  # type: ignore[arg-type]
                    )
        return list(self._found.values())
