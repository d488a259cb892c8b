"""Released names, kept importable from where they were."""

from itwin_profile.monitor.snapshots import get_gpu_stats, take_snapshots

__all__ = ["get_gpu_stats", "take_snapshots"]
