"""Finds how idle the GPU is at each line of a step that is shorter than a sensor's window.

Each window of a sensor holds a slightly different part of the step. Over many steps, a regression of the readings on
the time that each line had in their windows tells the lines apart. docs/sensors.md has the method.
"""

from bisect import bisect_left
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from itwin_profile.common.arithmetic import grouped
from itwin_profile.recording.events import Event
from itwin_profile.recording.lines import MAX_DENSE_SAMPLE_GAP_S, CodeLocation
from itwin_profile.timeline.traces import Array

_MIN_SPLIT_SAMPLES = 2.5
_MIN_COLUMN_SHARE = 0.04
_MAX_COLUMNS = 10
_MIN_READINGS = 20
_MIN_READINGS_PER_COLUMN = 6
_MIN_BUSY_SHARE = 0.02
_MIN_EXPLAINED = 0.15  # of the readings' variance
_MIN_SIGNIFICANCE = 6.0  # the F statistic
_PRIOR_SD = 0.5
# Where nearly every sample is at another line, a step is about as short as their spacing, and the fit can alias.
_MAX_MOVES_PER_SAMPLE = 0.75
_BLURRED_ERROR = 2
# What the regression cannot know: a line's idle time may lie at one end of it, and kernels differ in their power.
_MIN_MODEL_ERROR = 0.03
_MODEL_ERROR = 0.13


class Estimate(NamedTuple):
    """The share of the time at some lines for which the GPU was idle."""

    sites: frozenset[CodeLocation]
    idle_share: float
    sd: float


class PowerScale(NamedTuple):
    """What is needed to read power as busy time."""

    idle_W: tuple[float, float]  # at least, and at most
    instant_window_s: float
    mean_window_s: float | None  # of the usual power reading, if it is known to be a mean


class _Timeline:
    """Where the training thread was. Between two samples at different lines, it is taken to move halfway."""

    def __init__(self, excerpts: list[Event]) -> None:
        places = [
            CodeLocation(*place) if isinstance(place := excerpt["places"][index], list) else place
            for excerpt in excerpts
            for index in excerpt["stack"]["values"]
        ]
        self.times = _series(excerpts, "stack")[0]
        self.columns = _choose_columns(places)
        number = {place: index for index, column in enumerate(self.columns) for place in column}
        parts = _split_visits(np.array([number[place] for place in places]))
        used, parts = np.unique(parts, return_inverse=True)
        states = np.eye(len(used))[parts]
        self.shares = states.mean(axis=0)
        # Turns values for the parts into values for the columns.
        self.merge = (used // 2 == np.arange(len(self.columns))[:, None]) * self.shares
        self.merge /= self.merge.sum(axis=1, keepdims=True)
        self._gaps_s = np.diff(self.times)
        self._moves = np.diff(states, axis=0)
        self.moves_per_sample = float(np.count_nonzero(np.diff(used[parts] // 2))) / len(parts)
        self._edges = np.r_[self.times[0], self.times[:-1] + self._gaps_s / 2, self.times[-1]]
        self._seconds = np.vstack([np.zeros(len(used)), np.cumsum(states * np.diff(self._edges)[:, None], 0)])
        self._breaks = np.r_[0, np.cumsum(self._gaps_s > MAX_DENSE_SAMPLE_GAP_S)]

    def covers(self, starts: Array, ends: Array) -> Array:
        first, last = np.searchsorted(self.times, starts, "right") - 1, np.searchsorted(self.times, ends)
        is_inside = (first >= 0) & (last < len(self.times))
        return np.asarray(is_inside & (self._breaks[first] == self._breaks[np.minimum(last, len(self.times) - 1)]))

    def seconds_between(self, starts: Array, ends: Array) -> Array:
        """For each span, the time in each column."""
        edges = self._edges
        return np.column_stack(
            [np.interp(ends, edges, column) - np.interp(starts, edges, column) for column in self._seconds.T]
        )

    def sampling_noise(self, starts: Array, ends: Array) -> Array:
        """The covariance that not knowing the exact moment of each move adds to `seconds_between`, summed."""
        moments = self._edges[1:-1]
        spans = np.searchsorted(np.sort(starts), moments) - np.searchsorted(np.sort(ends), moments)
        variances = spans * np.minimum(self._gaps_s, np.mean(ends - starts)) ** 2 / 12
        return np.asarray((self._moves * variances[:, None]).T @ self._moves)


class _Fit(NamedTuple):
    """The result of one regression."""

    values: Array  # the reading that each column would give by itself, less the mean reading
    sds: Array
    explained: float


def excerpts_after(excerpts: list[Event], elapsed_s: float) -> list[Event]:
    def cut(series: dict[str, list[float]]) -> dict[str, list[float]]:
        first = bisect_left(series["ms"], 1e3 * elapsed_s)
        return {"ms": series["ms"][first:], "values": series["values"][first:]}

    names = ("stack", "busy_share", "instant_power_W", "mean_power_W")
    kept = ({**excerpt, **{name: cut(excerpt[name]) for name in names}} for excerpt in excerpts)
    return [excerpt for excerpt in kept if len(excerpt["stack"]["ms"]) > 1]


def estimate_idle_shares(excerpts: list[Event], scale: PowerScale | None) -> list[Estimate]:
    """An estimate for each group of lines, or none if no sensor's readings follow the lines."""
    timeline = _Timeline(excerpts)
    times, shares = _series(excerpts, "busy_share")
    if len(timeline.columns) < 2 or not len(times):
        return []
    weights = np.minimum(np.diff(times, prepend=times[0] - 0.1), 2.0)
    busy_share = float(np.average(shares, weights=weights))
    fits = [_regress(timeline, times, shares, excerpts[-1]["busy_window_s"])]
    if scale and busy_share > _MIN_BUSY_SHARE:
        for name, window_s in (("instant_power_W", scale.instant_window_s), ("mean_power_W", scale.mean_window_s)):
            fits.append(_regress_power(timeline, *_series(excerpts, name), window_s, scale.idle_W, busy_share))
    if not (found := [fit for fit in fits if fit]):
        return []
    # The sensors watch the same steps through the same samples, so together they are no surer than the best one.
    sds = np.array([np.hypot(fit.sds, _MIN_MODEL_ERROR + _MODEL_ERROR * (1 - fit.explained)) for fit in found])
    sds *= _BLURRED_ERROR if timeline.moves_per_sample > _MAX_MOVES_PER_SAMPLE else 1
    values = np.average([fit.values for fit in found], axis=0, weights=sds**-4)
    return [
        Estimate(frozenset(place for place in column if isinstance(place, CodeLocation)), 1 - busy_share - value, sd)
        for column, value, sd in zip(timeline.columns, values, sds.min(axis=0), strict=True)
    ]


def _regress_power(
    timeline: _Timeline,
    ends: Array,
    powers_W: Array,
    window_s: float | None,
    idle_W: tuple[float, float],
    busy_share: float,
) -> _Fit | None:
    """Power rises with the busy share, from the idle power at 0 to the mean power at the mean share."""
    if len(ends) < _MIN_READINGS or not window_s:
        return None
    mean_W = float(powers_W.mean())
    most_W = min(float(np.quantile(powers_W, 0.05)), 0.9 * mean_W)  # No reading is below the idle power.
    steepest_W, flattest_W = ((mean_W - min(bound_W, most_W)) / busy_share for bound_W in idle_W)
    slope_W = (steepest_W + flattest_W) / 2
    if (fit := _regress(timeline, ends, powers_W / slope_W, window_s)) is None:
        return None
    return fit._replace(sds=np.hypot(fit.sds, np.abs(fit.values) * (steepest_W - flattest_W) / slope_W / 4))


def _regress(timeline: _Timeline, ends: Array, readings: Array, window_s: float) -> _Fit | None:
    if len(ends) < _MIN_READINGS:
        return None
    if np.median(np.diff(ends)) < window_s / 2:
        # Overlapping windows differ by a short slice at each end, which shows far more of a step than their mean.
        is_used = timeline.covers(ends[:-1] - window_s, ends[1:]) & (np.diff(ends) < window_s / 2)
        starts, ends, y = ends[:-1][is_used], ends[1:][is_used], np.diff(readings)[is_used]
        slices = [(starts, ends, 1), (starts - window_s, ends - window_s, -1)]
    else:
        is_used = timeline.covers(ends - window_s, ends)
        slices, y = [(ends[is_used] - window_s, ends[is_used], 1)], readings[is_used]
    if len(y) < _MIN_READINGS or y.std() < 1e-6:  # Readings that differ only by rounding tell nothing.
        return None
    x = np.sum([sign * timeline.seconds_between(starts, ends) for starts, ends, sign in slices], axis=0) / window_s
    noise = np.sum([timeline.sampling_noise(starts, ends) for starts, ends, _ in slices], axis=0) / window_s**2
    return _solve(x - x.mean(axis=0), y - y.mean(), noise, timeline)


def _solve(x: Array, y: Array, noise: Array, timeline: _Timeline) -> _Fit | None:
    """Least squares, with the sampling noise taken out of `x`, where it would flatten the result."""
    count, columns = x.shape
    if count < _MIN_READINGS_PER_COLUMN * columns:
        return None
    ridge = np.eye(columns) * float(y.var()) / 2 / _PRIOR_SD**2
    plain = np.linalg.solve(x.T @ x + ridge, x.T @ y)
    explained = 1 - float(((y - x @ plain) ** 2).sum() / (y @ y))
    significance = explained / (columns - 1) / max((1 - explained) / (count - columns), 1e-9)
    if explained < _MIN_EXPLAINED or significance < _MIN_SIGNIFICANCE:
        return None
    # In a direction in which the samples show little but noise, at most half is taken out.
    root = np.linalg.cholesky(x.T @ x + ridge)
    unroot = np.linalg.inv(root)
    noise_shares, directions = np.linalg.eigh(unroot @ noise @ unroot.T)
    back = unroot.T @ directions
    inverse = (back / (1 - np.clip(noise_shares, 0, 0.5))) @ back.T
    values = inverse @ x.T @ y
    residual = float(((y - x @ values) ** 2).sum() / (count - columns))
    covariance = inverse @ (residual * x.T @ x + ridge @ ridge * _PRIOR_SD**2) @ inverse
    centre = timeline.merge - timeline.shares  # Only differences between the columns can be known.
    return _Fit(centre @ values, np.sqrt(np.maximum(np.diag(centre @ covariance @ centre.T), 0)), explained)


def _split_visits(columns: Array) -> Array:
    """Number the samples 2 * column, plus 1 in the second half of a visit to a line that lasts several samples.

    Queued work often runs out in the middle of a line. With one value for all of it, the fit would blame the next.
    """
    firsts = np.flatnonzero(np.diff(columns, prepend=-1))
    lengths = np.diff(firsts, append=len(columns))
    is_late = 2 * (np.arange(len(columns)) - np.repeat(firsts, lengths)) + 1 > np.repeat(lengths, lengths)
    is_long = np.bincount(columns) >= _MIN_SPLIT_SAMPLES * np.bincount(columns[firsts])
    return np.asarray(2 * columns + (is_late & is_long[columns]))


def _choose_columns(places: list[CodeLocation | str]) -> list[set[CodeLocation | str]]:
    """A column for each line that takes much time, one for the rest of each activity, and one per kind of window."""
    counts = {place: len(same) for place, same in grouped(places, lambda place: place).items()}
    largest = sorted(counts, key=lambda place: -counts[place])[:_MAX_COLUMNS]

    def key(place: CodeLocation | str) -> Hashable:
        if isinstance(place, str) or (place in largest and counts[place] >= _MIN_COLUMN_SHARE * len(places)):
            return place
        return place.activity, place.cause if place.has_known_cause else ""

    return [set(same) for same in grouped(counts, key).values()]


def _series(excerpts: list[Event], name: str) -> tuple[Array, Array]:
    times_s = np.concatenate([excerpt[name]["ms"] for excerpt in excerpts]) / 1e3
    return times_s, np.concatenate([excerpt[name]["values"] for excerpt in excerpts]).astype(float)
