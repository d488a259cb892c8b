"""One of two ranks, which turns out to use the other's GPU once the test makes the file `cuda`."""

import os
from pathlib import Path

from scripted import wait_for_file

from itwin_profile import GPUMonitor
from itwin_profile.backends.selection import TorchDevice
from itwin_profile.monitor.torch_devices import TorchDevices

crossed = [TorchDevice(0, f"r{1 - int(os.environ['RANK'])}", None)]  # There is no CUDA here to say so.
TorchDevices.look = lambda self: crossed if Path("cuda").exists() else []
with GPUMonitor(backend="dcgm", probing_interval=0.25):
    wait_for_file("stop")
