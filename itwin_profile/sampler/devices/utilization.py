"""A GPU's utilisation over time, and the window that its sensor averages over."""

from bisect import bisect_left
from collections import deque
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

DEFAULT_PERIOD_S = 0.2  # until the sensor has shown its own
_MIN_TRANSITIONS = 4
_MAX_HOLD_S = 0.45
_TIME = attrgetter("at")


class Point(NamedTuple):
    """An update of the sensor. Its share stands for the time since the point before it."""

    at: float
    busy_s: float  # cumulative
    covered_s: float  # cumulative
    busy_share: float


class UtilizationTrack:
    """Cumulative busy time. Time for which the sensor gave nothing is neither busy nor idle."""

    def __init__(self) -> None:
        self.period_s = DEFAULT_PERIOD_S
        self._points: list[Point] = []
        self._is_continuous = False
        self._ramp: list[float] = []  # the values since the GPU last read wholly idle or wholly busy
        self._ramp_lengths: deque[int] = deque(maxlen=50)
        self._periods_per_window: float | None = None

    @property
    def settled_until(self) -> float:
        return self._points[-1].at if self._points else 0.0

    @property
    def measured_window_s(self) -> float | None:
        """A sudden change of load takes one window to pass through the readings. None until some have been seen."""
        return self._periods_per_window and self._periods_per_window * self.period_s

    @property
    def window_s(self) -> float:
        """On every real card that we know of, the window is the period."""
        return self.measured_window_s or self.period_s

    def add(self, at: float, percent: float) -> None:
        """Add the value of the update at `at`. The updates since the last call had the last value."""
        share = min(percent / 100, 1.0)
        if not self._is_continuous:
            self._points.append(self._next_point(max(at - self.period_s, self.settled_until), share, 0.0))
            self._is_continuous, self._ramp = True, []
        last = self._points[-1]
        if share != last.busy_share:
            if at - last.at > 1.5 * self.period_s:
                self._extend(at - self.period_s, last.busy_share)
            self._follow_ramp(last.busy_share, share)
            at = max(at, self.settled_until + 1e-6)
        self._extend(at, share)

    def interrupt(self) -> None:
        """Note that a read failed, or came so late that updates were missed."""
        self._is_continuous = False

    def hold_until(self, at: float) -> None:
        """Let the last value stand until `at`, if that is near. The end of a call does not wait for an update."""
        if self._is_continuous:
            self._extend(min(at, self.settled_until + _MAX_HOLD_S), self._points[-1].busy_share)

    def totals_at(self, at: float) -> tuple[float, float]:
        """Cumulative busy and covered seconds, held at the ends."""
        points, index = self._points, self._index(at)
        if index in (0, len(points)):
            return points[min(index, len(points) - 1)][1:3] if points else (0.0, 0.0)
        left, right = points[index - 1], points[index]
        share = (at - left.at) / (right.at - left.at)
        return (
            left.busy_s + (right.busy_s - left.busy_s) * share,
            left.covered_s + (right.covered_s - left.covered_s) * share,
        )

    def busy_share(self, start: float, end: float) -> float | None:
        """The mean from `start` to `end`, or None unless nearly all of that was measured."""
        (busy_before, seen_before), (busy_s, seen_s) = self.totals_at(start), self.totals_at(end)
        seen_s -= seen_before
        return (busy_s - busy_before) / seen_s if seen_s > 0.9 * (end - start) else None

    def window_around(self, at: float) -> float | None:
        """The busy share of the sensor's window whose middle is nearest to `at`."""
        points, index = self._points, self._index(at + (self.window_s - self.period_s) / 2)
        is_measured = 0 < index < len(points) and points[index].covered_s > points[index - 1].covered_s
        return points[index].busy_share if is_measured else None

    def between(self, start: float, end: float) -> list[Point]:
        return self._points[self._index(start) : self._index(end)]

    def forget_before(self, at: float) -> None:
        del self._points[: max(self._index(at) - 1, 0)]

    def _index(self, at: float) -> int:
        return bisect_left(self._points, at, key=_TIME)

    def _extend(self, at: float, share: float) -> None:
        if (seconds := at - self.settled_until) > 1e-7:
            self._points.append(self._next_point(at, share, seconds))

    def _next_point(self, at: float, share: float, seconds: float) -> Point:
        last = self._points[-1] if self._points else Point(at, 0.0, 0.0, share)
        return Point(at, last.busy_s + share * seconds, last.covered_s + seconds, share)

    def _follow_ramp(self, old: float, new: float) -> None:
        ramp = self._ramp = [old, new] if old in (0.0, 1.0) else [*self._ramp[-20:], new]
        if {ramp[0], new} == {0.0, 1.0} and ramp == sorted(ramp, reverse=new == 0):
            lengths = self._ramp_lengths
            lengths.append(len(ramp) - 2)
            if len(lengths) >= _MIN_TRANSITIONS:
                shortest = sorted(lengths)[len(lengths) // 4]  # Loads that change slowly take longer.
                periods = fmean(length for length in lengths if length <= shortest + 1)
                self._periods_per_window = 1.0 if 0.7 <= periods <= 1.3 else max(periods, 0.1)
