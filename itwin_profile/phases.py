"""Released names, kept importable from where they were."""

from itwin_profile.monitor.phases import phase, step

__all__ = ["phase", "step"]
