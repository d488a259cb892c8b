"""Released names, kept importable from where they were."""

from itwin_profile.backends.snapshots import DeviceSnapshot, HostSnapshot, ProcessSnapshot, Snapshot

__all__ = ["DeviceSnapshot", "HostSnapshot", "ProcessSnapshot", "Snapshot"]
