"""Tallies the trainer's stack samples, with how idle the GPU was at each. docs/sensors.md has the method."""

import math
from collections import Counter, deque

from itwin_profile.recording.lines import CodeLocation, LocationTotals, Sites
from itwin_profile.recording.tallies import LINE
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.excerpts import MIXED, ExcerptLog
from itwin_profile.sampler.protocol import StackSample, Update
from itwin_profile.sampler.tallies import TallyLog

# Generated code can have any number of lines. These limits keep the analysis quick.
_MAX_SITES = 1000
_MAX_SITES_OF_A_CAUSE = 20  # beyond those
_MAX_SOURCES = 4000
_CERTAIN = 0.97  # A window this idle, or this busy, was so throughout.
_MAX_SAMPLE_S = 1.2  # A longer sample is set against the sensor's windows
_PIECE_S = 0.2  # in pieces of this length,
_MAX_PIECES = 1000  # but no more of them.
_SUSPENDED = CodeLocation("host", "suspended by a signal", "")


class LineLog:
    """Samples wait here until the readings around them are in."""

    def __init__(self, origin: float, tallies: TallyLog, excerpts: ExcerptLog) -> None:
        self._origin, self._tallies, self._excerpts = origin, tallies, excerpts
        self._waiting: deque[StackSample] = deque()
        self._sites = {CodeLocation(*name[1:]) for name in tallies.names(LINE)}
        self._sites_by_cause = Counter(site.cause for site in self._sites)
        self.sources: dict[str, str] = {}  # the text of each line
        self._suspended_at = -math.inf

    def add(self, update: Update) -> None:
        self._waiting.extend(update.stack_samples)
        if len(self.sources) < _MAX_SOURCES:
            self.sources.update(update.sources)

    def note_suspension(self, at: float) -> None:
        self._suspended_at = at

    def tally(self, at: float, histories: list[DeviceHistory]) -> None:
        """Tally the samples until `at`, so that a span which ends there has exactly its own."""
        gains: Sites = {}
        while self._waiting and self._waiting[0].at <= at:
            sample = self._waiting.popleft()
            if sample.seconds > _MAX_SAMPLE_S:
                site, totals = self._count_long(sample, histories)
            else:
                site = self._within_limit(sample.site)
                window, totals = _count(sample.seconds, _idle_share(histories, sample.at))
                self._excerpts.add(histories, sample.at, site, window)
            gains[site] = gains[site].plus(totals) if site in gains else totals

        for site, totals in gains.items():
            sources = {line: self.sources[line] for line in (site.location, site.inside) if line in self.sources}
            self._tallies.add((LINE, *site), at - self._origin, totals, sources=sources)

    def _count_long(self, sample: StackSample, histories: list[DeviceHistory]) -> tuple[CodeLocation, LocationTotals]:
        """No sample could be taken for a while: native code held the interpreter lock, or the job was suspended."""
        was_suspended = self._suspended_at > sample.at - sample.seconds
        pieces = min(math.ceil(sample.seconds / _PIECE_S), _MAX_PIECES)
        piece_s, totals = sample.seconds / pieces, LocationTotals()
        for piece in range(pieces):
            idle_share = _idle_share(histories, sample.at - (piece + 0.5) * piece_s)
            if idle_share is not None or not histories:
                totals = totals.plus(_count(piece_s, idle_share)[1])
        return self._within_limit(_SUSPENDED if was_suspended else sample.site), totals

    def _within_limit(self, site: CodeLocation) -> CodeLocation:
        """Each kind of work has its own limit, so a start-up's many lines leave room for a first checkpoint."""
        if site in self._sites:
            return site
        if len(self._sites) >= _MAX_SITES:
            if not site.has_known_cause:
                return CodeLocation(site.activity, "other code", "")
            if self._sites_by_cause[site.cause] >= _MAX_SITES_OF_A_CAUSE:
                return CodeLocation(site.activity, site.cause, "")
        self._sites.add(site)
        self._sites_by_cause[site.cause] += 1
        return site


def _count(seconds: float, idle_share: float | None) -> tuple[str, LocationTotals]:
    """The kind of window that some time fell in, and what that time adds to its line."""
    if idle_share is None:
        return "unknown", LocationTotals(seconds)
    if idle_share >= _CERTAIN:
        return "idle", LocationTotals(seconds, idle_s=seconds * idle_share)
    if idle_share <= 1 - _CERTAIN:
        return "busy", LocationTotals(seconds)
    return MIXED, LocationTotals(seconds, mixed_s=seconds, mixed_idle_s=seconds * idle_share)


def _idle_share(histories: list[DeviceHistory], at: float) -> float | None:
    shares = []
    for history in histories:
        with history.lock:
            if (share := history.utilization.window_around(at)) is not None:
                shares.append(share)
    return 1 - sum(shares) / len(shares) if shares else None
