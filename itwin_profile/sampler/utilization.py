"""A GPU's utilisation over time."""

from bisect import bisect_left
from typing import NamedTuple

# A reading is the mean of the time before it: 1/6 s on data-centre GPUs, up to 1 s on others.
WINDOW_S = 1 / 6


class Point(NamedTuple):
    at: float
    busy_s: float  # cumulative
    covered_s: float  # cumulative
    busy_share: float
    power_W: float | None


class UtilizationTrack:
    def __init__(self, longest_gap_s: float = 2.0) -> None:
        self._longest_gap_s = longest_gap_s
        self._points: list[Point] = []

    def add(self, at: float, percent: float, power_W: float | None) -> None:
        share = min(percent / 100, 1.0)
        if not self._points:
            self._points.append(Point(at, 0.0, 0.0, share, power_W))
        elif at > (last := self._points[-1]).at:
            seconds = at - last.at if at - last.at <= self._longest_gap_s else 0.0
            self._points.append(Point(at, last.busy_s + share * seconds, last.covered_s + seconds, share, power_W))

    def totals_at(self, at: float) -> tuple[float, float]:
        """Cumulative busy and covered seconds, held at the ends."""
        if pair := self._around(at):
            left, right = pair
            share = (at - left.at) / (right.at - left.at)
            return (
                left.busy_s + (right.busy_s - left.busy_s) * share,
                left.covered_s + (right.covered_s - left.covered_s) * share,
            )
        if not self._points:
            return 0.0, 0.0
        end = self._points[0 if at <= self._points[0].at else -1]
        return end.busy_s, end.covered_s

    def busy_share_around(self, at: float) -> float | None:
        """What the sensor gave for the window whose middle is `at`."""
        at += WINDOW_S / 2
        if (pair := self._around(at)) is None:
            is_at_end = self._points and 0 <= at - self._points[-1].at <= WINDOW_S
            return self._points[-1].busy_share if is_at_end else None
        left, right = pair
        if right.covered_s == left.covered_s:
            return None
        return left.busy_share + (right.busy_share - left.busy_share) * (at - left.at) / (right.at - left.at)

    def power_just_after(self, at: float, within_s: float) -> float | None:
        pair = self._around(at)
        return pair[1].power_W if pair and pair[1].at - at <= within_s else None

    def between(self, start: float, end: float) -> list[Point]:
        first, last = (bisect_left(self._points, at, key=lambda point: point.at) for at in (start, end))
        return self._points[first:last]

    def forget_before(self, at: float) -> None:
        del self._points[: max(bisect_left(self._points, at, key=lambda point: point.at) - 1, 0)]

    def _around(self, at: float) -> tuple[Point, Point] | None:
        index = bisect_left(self._points, at, key=lambda point: point.at)
        return (self._points[index - 1], self._points[index]) if 0 < index < len(self._points) else None
