"""Current readings, for the user's own logging."""

from itwin_profile.readings.client import get_gpu_stats, take_snapshots
from itwin_profile.readings.snapshots import DeviceSnapshot, HostSnapshot, ProcessSnapshot, Snapshot

__all__ = ["DeviceSnapshot", "HostSnapshot", "ProcessSnapshot", "Snapshot", "get_gpu_stats", "take_snapshots"]
