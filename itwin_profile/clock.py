"""The grid of sampling instants."""

import math

from itwin_profile.settings import Settings


def next_tick(elapsed_s: float, period_s: float, settings: Settings) -> float:
    """The first grid point after `elapsed_s`. Points are computed, never summed, so they cannot drift.

    The end of the warm-up is a grid point, so that each logged interval is whole.
    """
    ticks = math.floor((elapsed_s - settings.warmup_time) / period_s + 1e-6) + 1
    return settings.warmup_time + ticks * period_s
