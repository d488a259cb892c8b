"""Cuts the GPUs' histories at the edges of spans, and records the cuts."""

import os

from itwin_profile.recording.cuts import Cut, Cuts, cut_event
from itwin_profile.recording.events import Event
from itwin_profile.sampler.devices.history import DeviceHistory, cut_all

_DECIMALS = 4  # far finer than any sensor


class Edge:
    """An instant that begins or ends a span. It keeps its cuts, since a span can outlast a history's memory."""

    def __init__(self, at: float, histories: list[DeviceHistory]) -> None:
        self.at = at
        self.cuts: Cuts = cut_all(histories, at)

    def refresh(self, histories: list[DeviceHistory]) -> Cuts:
        """A cut is better made late, when the readings on both sides of it are in."""
        for history in histories:
            if history.remembers(self.at) or history.number not in self.cuts:
                self.cuts[history.number] = history.cut(self.at)
        return self.cuts

    def to_event(self, origin: float) -> Event:
        rounded = {number: Cut(*(round(value, _DECIMALS) for value in cut)) for number, cut in self.cuts.items()}
        return cut_event(self.at - origin, os.getpid(), rounded)
