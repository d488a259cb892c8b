"""Released names, kept importable from where they were."""

from itwin_profile.backends.snapshots import DeviceSnapshot, HostSnapshot, ProcessSnapshot, Snapshot
from itwin_profile.monitor.snapshots import get_gpu_stats, take_snapshots

__all__ = ["DeviceSnapshot", "HostSnapshot", "ProcessSnapshot", "Snapshot", "get_gpu_stats", "take_snapshots"]
