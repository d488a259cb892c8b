"""Where readings come from."""

from itwin_profile.backends.amd import AMDBackend
from itwin_profile.backends.base import Device, GPUBackend, Reading, Status, Throttle
from itwin_profile.backends.nvidia import NvidiaBackend
from itwin_profile.backends.registry import detect_gpu_backend, open_backend
from itwin_profile.backends.simulated import SimulatedBackend

__all__ = [
    "AMDBackend",
    "Device",
    "GPUBackend",
    "NvidiaBackend",
    "Reading",
    "SimulatedBackend",
    "Status",
    "Throttle",
    "detect_gpu_backend",
    "open_backend",
]
