"""Appends a stream's tallies, and names each series the first time."""

from collections.abc import Iterable, Sequence
from typing import Any

from itwin_profile.recording.events import Event
from itwin_profile.recording.tallies import AMOUNTS, MAX_SERIES, Series, Tally, read_tallies
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.sampler.event_log import EventLog

_NOTHING = (0.0,) * AMOUNTS
_MIN_PERIOD_S = 1.0  # The longer keeps a GPU-day with a few phases under 15 MB.
_MAX_PERIOD_S = 8.0
_PERIOD_OVER_AGE = 0.001  # A kill loses no more of a call than this.
_COUNTS = slice(0, 3)  # steps, samples and tokens, which must come out exact


def tally_period_s(age_s: float) -> float:
    return min(max(_PERIOD_OVER_AGE * age_s, _MIN_PERIOD_S), _MAX_PERIOD_S)


class TallyLog:
    """Collects one batch of tallies at a time. `earlier` are the events of the sampler that this one replaces."""

    def __init__(self, writer: StreamWriter, event_log: EventLog, earlier: Iterable[Event] = ()) -> None:
        self._writer, self._event_log = writer, event_log
        self._numbers = {tuple(event["name"]): event["number"] for event in earlier if event["event"] == "tally"}
        self._recorded: dict[int, Sequence[float]] = {}  # the sum of each series' tallies
        self._told: dict[Series, Sequence[float]] = {}  # what `update` was last given
        self._tallied_s: dict[int, float] = {}
        self._batch = bytearray()
        self.closed_s = 0.0  # when the last batch was closed
        for tally in read_tallies(writer.tallies):
            self._note(tally)
            self.closed_s = max(self.closed_s, tally.elapsed_s)

    def names(self, kind: str) -> list[Series]:
        return [name for name in self._numbers if name[0] == kind]

    def add(self, name: Series, elapsed_s: float, gains: Sequence[float], **facts: Any) -> None:
        """Tally what a series has gained. `facts` are recorded with its name."""
        if name not in self._numbers:
            if len(self._numbers) == MAX_SERIES:
                return
            self._numbers[name] = len(self._numbers)
            self._event_log.event("tally", number=self._numbers[name], name=name, **facts)
        record = Tally(elapsed_s, self._numbers[name], (*gains, *_NOTHING[len(gains) :])).pack()
        self._batch += record
        self._note(Tally.unpack(record))  # In the precision of the file, so that the next tally makes up for it.

    def update(self, name: Series, elapsed_s: float, totals: Sequence[float]) -> None:
        """Tally a series of which the trainer keeps the totals."""
        self._told[name] = totals
        self.add(name, elapsed_s, self._gains(name, totals))
        rest = self._gains(name, totals)
        if any(abs(count) >= 0.5 for count in rest[_COUNTS]):  # Single precision is exact only to 16 million.
            self.add(name, elapsed_s, rest)

    def resume(self, name: Series) -> None:
        """Record that a series has stood still until the last batch, so that its next gain is not spread back."""
        if self._tallied_s.get(self._numbers.get(name, -1), 0.0) < self.closed_s:
            self.add(name, self.closed_s, _NOTHING)

    def has_changed(self, name: Series, totals: Sequence[float]) -> bool:
        return self._told.get(name) != totals

    def close_batch(self, elapsed_s: float) -> None:
        if self._batch:
            self._writer.tally_records(bytes(self._batch))
            self._batch.clear()
        self.closed_s = elapsed_s

    def _gains(self, name: Series, totals: Sequence[float]) -> list[float]:
        recorded = self._recorded.get(self._numbers.get(name, -1), _NOTHING)
        return [total - before for total, before in zip(totals, recorded, strict=False)]

    def _note(self, tally: Tally) -> None:
        recorded = self._recorded.get(tally.series, _NOTHING)
        self._recorded[tally.series] = [before + gain for before, gain in zip(recorded, tally.amounts, strict=True)]
        self._tallied_s[tally.series] = tally.elapsed_s
