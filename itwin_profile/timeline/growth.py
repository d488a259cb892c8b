"""Whether memory grows steadily. The sampler asks too, so it needs no NumPy."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from itwin_profile.common.units import format_duration, format_number

MIN_GPU_GROWTH_MIB = 200
_MIN_HOST_GROWTH_MIB = 1024
_MIN_GROWTH_OF_LIMIT = 0.1  # which counts under a small limit
_PARTS = 6
_MIN_RISE = 1 / 30  # of the whole growth, from each part to the next
_MIN_LATE_PACE = 0.66  # of the mean pace, over the last two parts
_MIN_LAST_PACE = 0.25  # and within the last
_MIN_RESERVED_SHARE = 0.5


class Growth(NamedTuple):
    """A steady rise of memory."""

    first_MiB: float
    last_MiB: float
    MiB_per_s: float

    def __str__(self) -> str:
        return f"from {format_number(self.first_MiB)} to {format_number(self.last_MiB, 'MiB')}"

    def forecast(self, limit_MiB: float) -> str:
        limit, left = format_number(limit_MiB, "MiB"), format_duration(self.seconds_until(limit_MiB))
        return f"At that rate its {limit} are full in {left}, which would end the job."

    def seconds_until(self, limit_MiB: float) -> float:
        return max(limit_MiB - self.last_MiB, 0.0) / self.MiB_per_s

    def only_fills(self, reserved_MiB: Sequence[float]) -> bool:
        """Whether the process had asked for that memory beforehand, as for a replay buffer of a fixed size."""
        gained_MiB = self.last_MiB - self.first_MiB
        return bool(reserved_MiB) and reserved_MiB[-1] - reserved_MiB[0] < _MIN_RESERVED_SHARE * gained_MiB


def min_host_growth_MiB(limit_MiB: float | None) -> float:
    return min(_MIN_HOST_GROWTH_MIB, _MIN_GROWTH_OF_LIMIT * (limit_MiB or math.inf))


def steady_growth(times_s: Sequence[float], values_MiB: Sequence[float], min_MiB: float) -> Growth | None:
    """A rise that levels off is an allocator warming up, and not a leak."""
    if len(values_MiB) < _PARTS:
        return None
    size, longer = divmod(len(values_MiB), _PARTS)
    edges = [part * size + min(part, longer) for part in range(_PARTS + 1)]
    floors = [min(values_MiB[start:end]) for start, end in pairwise(edges)]
    rises = [after - before for before, after in pairwise(floors)]
    growth_MiB, last = floors[-1] - floors[0], values_MiB[edges[-2] :]
    if growth_MiB < min_MiB or min(rises) < _MIN_RISE * growth_MiB:
        return None
    mean_rise_MiB, last_rise_MiB = growth_MiB / len(rises), max(last[len(last) // 2 :]) - min(last)
    if sum(rises[-2:]) / 2 < _MIN_LATE_PACE * mean_rise_MiB or (
        len(last) > 2 and last_rise_MiB < _MIN_LAST_PACE * mean_rise_MiB
    ):
        return None
    return Growth(values_MiB[0], values_MiB[-1], mean_rise_MiB * _PARTS / (times_s[-1] - times_s[0]))
