"""The code that runs in the training process. The path of a measured call starts at `decorator.py`."""

from itwin_profile.monitor.gpu_monitor import GPUMonitor, running_monitor

__all__ = ["GPUMonitor", "running_monitor"]
