"""`Tallies`: a stream's lines, steps and phases, folded over any span."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from itwin_profile.recording.events import Event
from itwin_profile.recording.lines import CodeLocation, LocationTotals, Sites
from itwin_profile.recording.tallies import AMOUNTS, LINE, Series, Tally
from itwin_profile.timeline.traces import Array


class Tallies:
    """The records of a tally file, in the order in which they were written, with their series' names."""

    def __init__(self, names: Mapping[int, Series], times_s: Array, series: Array, amounts: Array) -> None:
        self._names = names
        self._times_s, self._series, self._amounts = times_s, series, amounts

    @classmethod
    def of_records(cls, naming: Iterable[Event], records: Array) -> "Tallies":
        return cls(_names(naming), records["elapsed_s"], records["series"], records["amounts"])

    @classmethod
    def of_list(cls, naming: Iterable[Event], tallies: Sequence[Tally]) -> "Tallies":
        times_s = np.array([tally.elapsed_s for tally in tallies], float)
        series = np.array([tally.series for tally in tallies], int)
        amounts = np.array([tally.amounts for tally in tallies], float).reshape(-1, AMOUNTS)
        return cls(_names(naming), times_s, series, amounts)

    def __len__(self) -> int:
        return len(self._series)

    def names(self, kind: str) -> list[Series]:
        """The series of one kind, in the order of their first tally."""
        return [name for name in self._names.values() if name[0] == kind]

    def running(self, name: Series) -> tuple[Array, Array]:
        """The times of a series' tallies, and its totals at each."""
        positions = self._positions.get(name, np.empty(0, int))
        return self._times_s[positions], np.cumsum(self._amounts[positions], axis=0, dtype=float)

    def total(self, name: Series) -> list[float]:
        totals = self.running(name)[1]
        return [float(amount) for amount in totals[-1]] if len(totals) else [0.0] * AMOUNTS

    def totals_at(self, name: Series, instants_s: Array | Sequence[float]) -> Array:
        """A row for each instant. Between two of its tallies, a series is taken to grow evenly."""
        times_s, totals = self.running(name)
        times_s = np.maximum.accumulate(np.r_[0.0, times_s])
        return np.column_stack([np.interp(instants_s, times_s, np.r_[0.0, column]) for column in totals.T])

    def gain(self, name: Series, start_s: float, end_s: float) -> list[float]:
        before, after = self.totals_at(name, [start_s, end_s])
        return [max(float(amount), 0.0) for amount in after - before]

    def lines(self, start_s: float = -np.inf, end_s: float = np.inf) -> Sites:
        """Where the training thread was in a span. The sampler closes a tally at each edge of a stage."""
        is_inside = (self._times_s > start_s) & (self._times_s <= end_s)
        series, amounts = self._series[is_inside], self._amounts[is_inside]
        size = int(series.max(initial=0)) + 1
        sums = np.column_stack([np.bincount(series, column, size) for column in amounts.T[: len(LocationTotals())]])
        return {
            CodeLocation(*name[1:]): LocationTotals(*np.maximum(sums[number], 0).tolist())
            for number, name in self._names.items()
            if name[0] == LINE and number < size and sums[number, 0] > 1e-9
        }

    def line_times(self, sites: Iterable[CodeLocation], start_s: float, end_s: float) -> tuple[Array, Array]:
        """When some lines were tallied in a span, and their seconds at each of those times."""
        positions = np.sort(np.concatenate([self._positions.get((LINE, *site), np.empty(0, int)) for site in sites]))
        positions = positions[(self._times_s[positions] > start_s) & (self._times_s[positions] <= end_s)]
        return self._times_s[positions], self._amounts[positions, 0]

    def last_line(self) -> CodeLocation | None:
        """Where the training thread spent most of the last tally."""
        numbers = [number for number, name in self._names.items() if name[0] == LINE]
        times_s = self._times_s[np.isin(self._series, numbers)]
        sites = self.lines(start_s=np.nextafter(times_s.max(), -np.inf)) if len(times_s) else {}
        return max(sites, key=lambda site: sites[site].seconds, default=None)

    def between(self, start_s: float, end_s: float) -> "Tallies":
        """Those of a span, as if the call had begun with it."""
        is_inside = (self._times_s > start_s) & (self._times_s <= end_s)
        return Tallies(
            self._names, self._times_s[is_inside] - start_s, self._series[is_inside], self._amounts[is_inside]
        )

    def followed_by(self, later: "Tallies") -> "Tallies":
        return Tallies(
            later._names,
            np.r_[self._times_s, later._times_s],
            np.r_[self._series, later._series],
            np.vstack([self._amounts, later._amounts]),
        )

    def condensed(self, edges_s: Iterable[float]) -> "Tallies":
        """One tally for each series between two edges. A span from edge to edge keeps its figures."""
        cells = np.searchsorted(np.sort(list(edges_s)), self._times_s)
        keys, which = np.unique(cells * (int(self._series.max(initial=0)) + 1) + self._series, return_inverse=True)
        amounts = np.column_stack([np.bincount(which, column, len(keys)) for column in self._amounts.T])
        last = np.zeros(len(keys), int)
        last[which] = np.arange(len(which))
        order = np.argsort(last)
        return Tallies(self._names, self._times_s[last[order]], self._series[last[order]], amounts[order])

    @cached_property
    def _positions(self) -> dict[Series, Array]:
        order = np.argsort(self._series, kind="stable")
        numbers, firsts = np.unique(self._series[order], return_index=True)
        groups = zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False)
        return {self._names[number]: positions for number, positions in groups if number in self._names}


def _names(naming: Iterable[Event]) -> dict[int, Series]:
    return {event["number"]: tuple(event["name"]) for event in naming}
