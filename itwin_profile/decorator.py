"""Released names, kept importable from where they were."""

from itwin_profile.monitor.decorator import measure_gpu_utilization

__all__ = ["measure_gpu_utilization"]
