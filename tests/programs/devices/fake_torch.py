"""torch cannot see simulated boards, so this stands in for what it would say about them."""

import sys
from types import SimpleNamespace


def start_cuda(devices):
    """`devices` has the properties of those in use, by ordinal."""
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 4,
        memory_reserved=lambda ordinal: ordinal in devices,
        get_device_properties=lambda ordinal: SimpleNamespace(**devices[ordinal]),
    )
    sys.modules["torch"] = SimpleNamespace(cuda=cuda)
