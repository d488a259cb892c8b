"""A simulated GPU that is busy whenever the job's model computes, so that a machine with none can show findings.

`monitor.demo_load` writes its sensors to a file, which this reads. It is never chosen unless asked for.
"""

import os
import struct

from itwin_profile.backends.base import Device, GPUBackend, Reading
from itwin_profile.backends.simulated import SimulatedBackend
from itwin_profile.errors import NoGPUError
from itwin_profile.settings import DEMO_BACKEND

FILE_VARIABLE = "_ITWIN_PROFILE_DEMO_SENSORS"
SENSORS = struct.Struct("3d")  # utilisation in percent, power in W, and the energy so far in J


class DemoBackend(SimulatedBackend):
    """Every index shows this rank's load."""

    def __init__(self) -> None:
        if FILE_VARIABLE not in os.environ:
            raise NoGPUError("its GPU exists only inside a measured Python process")
        self._file = open(os.environ[FILE_VARIABLE], "rb")  # noqa: SIM115 - Its path goes when the trainer dies.

    @property
    def man_type(self) -> str:
        return DEMO_BACKEND

    def get_gpu_utilization(self, handle: int) -> float:
        return self._sensors()[0]

    def get_gpu_power_usage(self, handle: int) -> float:
        return self._sensors()[1]

    def read(self, device: Device) -> Reading:
        reading = GPUBackend.read(self, device)
        reading.energy_J = self._sensors()[2]
        return reading

    def _sensors(self) -> tuple[float, ...]:
        return SENSORS.unpack(os.pread(self._file.fileno(), SENSORS.size, 0))
