"""What the warm-up leaves out, and the grid of intervals that begins where it ends."""

import math

MIN_AFTER_WARMUP_S = 0.999
EPSILON_S = 1e-6  # An interval that ends this close to an instant ends at it.


def skipped_s(warmup_s: float, duration_s: float, min_after_s: float = MIN_AFTER_WARMUP_S) -> float:
    """How much of a call's start is left out of the logged series and of the mean utilisation.

    If training ends within a second of the warm-up, nothing is: that moment says nothing about the call.
    """
    return warmup_s if duration_s - warmup_s > min(warmup_s, min_after_s) else 0.0


def next_tick(elapsed_s: float, period_s: float, warmup_s: float) -> float:
    """The first grid point after `elapsed_s`. Points are computed, never summed, so they cannot drift."""
    return warmup_s + (math.floor((elapsed_s - warmup_s) / period_s + EPSILON_S) + 1) * period_s
