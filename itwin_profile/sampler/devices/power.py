"""A GPU's power readings, and what they show beside its utilisation: its idle power, and the time that it waits."""

import math
from bisect import bisect_left
from collections import deque
from statistics import median
from typing import NamedTuple

from itwin_profile.recording.profile import PowerLevels
from itwin_profile.sampler.devices.utilization import UtilizationTrack

_MAX_READING_S = 1.25  # A reading stands for the time since the one before, up to this.
_SETTLING_S = 0.2  # for the power to fall after the last kernel
_MAX_IDLE_S = 10.0  # After longer without work, some cards go to sleep although a context is open.
_MIN_IDLE_READINGS = 3


class PowerPoint(NamedTuple):
    """One reading of power."""

    at: float
    power_W: float
    window_s: float  # what the reading may average over, at most


class PowerTrack:
    """The readings of the finest power sensor that is being read. `levels` continues a previous sampler's."""

    def __init__(self, levels: PowerLevels | None = None) -> None:
        self.levels = levels or PowerLevels()
        self._points: list[PowerPoint] = []
        self._unclassified: deque[PowerPoint] = deque(maxlen=1000)
        self._classified_at: float | None = None
        self._busy_at = -math.inf
        self._idle_readings_W: deque[float] = deque(maxlen=50)

    def add(self, point: PowerPoint) -> None:
        if point.power_W and (not self._points or point.at > self._points[-1].at):
            self._points.append(point)
            self._unclassified.append(point)
            self.levels.lowest_W = min(point.power_W, self.levels.lowest_W or math.inf)

    def classify(self, utilization: UtilizationTrack) -> None:
        """Set the new readings against the utilisation, as far as that is known."""
        while self._unclassified and self._unclassified[0].at <= utilization.settled_until:
            at, power_W, window_s = self._unclassified.popleft()
            seconds, self._classified_at = min(at - (self._classified_at or at), _MAX_READING_S), at
            if (share := utilization.busy_share(at - window_s, at)) is None:
                continue
            self.levels.add(power_W, share, seconds)
            if share > 0:
                self._busy_at = at
            # Only a GPU that has worked is sure to have a context, without which it draws far less.
            elif _SETTLING_S < at - self._busy_at < _MAX_IDLE_S:
                self._idle_readings_W.append(power_W)
        if len(self._idle_readings_W) >= _MIN_IDLE_READINGS:
            self.levels.idle_W = median(self._idle_readings_W)

    def between(self, start: float, end: float) -> list[PowerPoint]:
        return self._points[self._index(start) : self._index(end)]

    def forget_before(self, at: float) -> None:
        del self._points[: self._index(at)]

    def _index(self, at: float) -> int:
        return bisect_left(self._points, at, key=lambda point: point.at)
