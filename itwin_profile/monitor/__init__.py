"""The code that runs in the training process. The path of a measured call starts at `decorator.py`."""

from itwin_profile.monitor.gpu_monitor import GPUMonitor
from itwin_profile.monitor.measured_call import running_call

__all__ = ["GPUMonitor", "running_call"]
