"""A cut: one GPU's running figures at an edge of a span, made while the sampler still has its fine readings."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from itwin_profile.recording.events import Event

_DECIMALS = 6  # An instant is kept to a microsecond.


class Cut(NamedTuple):
    """The figures count from an arbitrary zero, so only the difference of two cuts by one sampler means anything."""

    energy_J: float = 0.0
    energy_covered_s: float = 0.0
    busy_s: float = 0.0
    busy_covered_s: float = 0.0
    integrated_s: float = 0.0  # the part of `energy_covered_s` that came from power, and not from the counter
    error_J: float = 0.0  # how much energy may be on the wrong side; infinite where there are no readings
    date_error_J: float = 0.0  # and how much more, if the nearest reading was made at another time than we think
    shortest_energy_s: float = 0.0  # A shorter span has no update of the energy to itself,
    shortest_busy_s: float = 0.0  # or no window of the utilisation.


Cuts = dict[int, Cut]  # of one instant, by the GPU's number


def cut_event(elapsed_s: float, sampler: int | str, cuts: Mapping[int, Cut]) -> Event:
    """JSON has no infinity, so a cut that has no readings is left out."""
    gpus = {str(number): list(cut) for number, cut in cuts.items() if math.isfinite(cut.error_J)}
    return {"event": "cut", "elapsed_s": elapsed_s, "sampler": sampler, "gpus": gpus}


class RecordedCuts:
    """A stream's cuts, by their instant."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._by_instant: dict[float, dict[int | str, dict[str, list[float]]]] = {}
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        by_sampler = self._by_instant.setdefault(round(event["elapsed_s"], _DECIMALS), {})
        by_sampler[event["sampler"]] = event["gpus"]

    def pairs(self, start_s: float, end_s: float) -> dict[int, tuple[Cut, Cut]]:
        """For each GPU that one sampler has cut at both instants, those two cuts."""
        starts = self._by_instant.get(round(start_s, _DECIMALS), {})
        ends = self._by_instant.get(round(end_s, _DECIMALS), {})
        pairs = {}
        for sampler in starts.keys() & ends.keys():
            for number in starts[sampler].keys() & ends[sampler].keys():
                pairs[int(number)] = (Cut(*starts[sampler][number]), Cut(*ends[sampler][number]))
        return pairs
