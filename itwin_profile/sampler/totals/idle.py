"""Sets the training thread's stack samples against the GPU's idle time. docs/idle-causes.md has the method."""

import copy
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from itwin_profile.recording.profile import (
    MAX_DENSE_SAMPLE_GAP_S,
    CodeLocation,
    LocationTotals,
    sites_from_json,
    sites_to_json,
)
from itwin_profile.recording.steps import AFTER_STEPS, FIRST_STEPS, UNTIL_FIRST_STEP, UNTIL_STEADY
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import INSTANT_WINDOW_S
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import StackSample, Update

_MAX_SITES, _MAX_SOURCES = 300, 2000
_MAX_SITES_OF_A_KIND = 20  # beyond those
_STAGE_STEPS = {UNTIL_FIRST_STEP: 1, UNTIL_STEADY: FIRST_STEPS}
_CERTAIN = 0.97  # A window this idle, or this busy, was so throughout.
_MAX_SAMPLE_S, _PIECE_S = 1.2, 0.2
_MIN_EXCERPT_S, _MAX_EXCERPT_S = 1.0, 5.0
# Excerpts may cover the first of these, and the second more each time that the call's age doubles.
_FIRST_EXCERPTS_S, _FURTHER_EXCERPTS_S = 20.0, 12.0
_DENSE_FOR_S, _YOUNG_S = 5.0, 8.0
_MAX_MOVES_PER_SAMPLE = 0.33  # With more, the samples are too far apart to show how long each line takes.
_MIXED = "mixed"


class IdleTracker:
    """Accumulates the time at each line, and how idle the GPU was meanwhile. `profile` is a previous sampler's.

    A sensor's window is often longer than a step, and then cannot tell which line the GPU waited for. For such
    stretches it records excerpts of dense stack samples and readings, which `analysis.idle` fits.
    """

    def __init__(self, origin: float, event_log: EventLog, profile: dict[str, Any]) -> None:
        self._origin, self._event_log = origin, event_log
        self._waiting: deque[StackSample] = deque()
        self._sites = sites_from_json(profile.get("sites", []))
        # The totals until the first step and until the steady state, and those since the last step.
        self._stages = {name: sites_from_json(each) for name, each in profile.get("stage_sites", {}).items()}
        self._stage_ends: dict[str, float] = {}
        self._last_step_at = math.inf
        self._sources: dict[str, str] = profile.get("sources", {})
        self._worker_lines: Mapping[str, float] = {}
        self._excerpts_s: float = profile.get("excerpts_s", 0.0)
        self._excerpt: list[tuple[float, CodeLocation | str]] = []  # Outside mixed windows, the line is of no interest.
        self._mixed_at = self._blurred_at = -math.inf
        self._settled_at = origin
        self._last_site: CodeLocation | None = None
        self._moves_per_sample = 0.0  # a moving average
        self._suspended_at = -math.inf

    @property
    def wants_dense_samples(self) -> bool:
        has_room = self._excerpts_s < self._allowance_s(self._settled_at)
        is_young = self._settled_at - self._origin < _YOUNG_S  # It may end before sparse samples add up.
        needed_at = self._mixed_at if is_young else min(self._mixed_at, self._blurred_at)
        return has_room and self._settled_at - needed_at < _DENSE_FOR_S

    def add(self, update: Update) -> None:
        self._waiting.extend(update.stack_samples)
        self._worker_lines = update.worker_lines
        self._sources.update(update.sources if len(self._sources) < _MAX_SOURCES else {})
        first = update.progress.record.first
        ends = {name: first[count - 1].at for name, count in _STAGE_STEPS.items() if len(first) >= count}
        for name in [name for name, at in self._stage_ends.items() if ends.get(name) != at]:
            self._stages.pop(name, None)  # The script has begun to count its own steps.
        self._stage_ends = ends
        if first and update.progress.last_step_at != self._last_step_at:
            self._last_step_at, self._stages[AFTER_STEPS] = update.progress.last_step_at, {}

    def note_suspension(self, at: float) -> None:
        self._suspended_at = at

    def settle(self, histories: list[DeviceHistory], until: float) -> None:
        """Account for the samples before `until`, up to which the histories are complete."""
        while self._waiting and self._waiting[0].at <= until:
            at, seconds, site = self._waiting.popleft()
            self._settled_at = at
            for name in [name for name, end in self._stage_ends.items() if end < at and name not in self._stages]:
                self._stages[name] = copy.deepcopy(self._sites)
            site = self._within_limit(site)
            if seconds > _MAX_SAMPLE_S:
                self._count_long(histories, at, seconds, site)
            else:
                idle_share = _idle_share(histories, at)
                window = self._count(site, seconds, idle_share)
                self._mixed_at = at if window == _MIXED else self._mixed_at
                self._moves_per_sample += ((site != self._last_site) - self._moves_per_sample) / 40
                self._blurred_at = at if self._moves_per_sample > _MAX_MOVES_PER_SAMPLE else self._blurred_at
                self._last_site = site
                self._extend_excerpt(histories, at, site if window == _MIXED else window)
        if until == math.inf:
            self._close_excerpt(histories)

    def snapshot(self) -> dict[str, Any]:
        return {"sites": sites_to_json(self._sites), "excerpts_s": self._excerpts_s}

    def details(self) -> dict[str, Any]:
        """What the whole call's profile has beside the totals."""
        seen = {*self._worker_lines, *(line for site in self._sites for line in (site.location, site.inside))}
        return {
            "stage_sites": {name: sites_to_json(sites) for name, sites in self._stages.items()},
            "worker_lines": self._worker_lines,
            "sources": {line: text for line, text in self._sources.items() if line in seen},
        }

    def _within_limit(self, site: CodeLocation) -> CodeLocation:
        """Each kind of work has its own limit, so a start-up's many lines leave room for a first checkpoint."""
        if site in self._sites or len(self._sites) < _MAX_SITES:
            return site
        if not site.has_known_cause:
            return CodeLocation(site.activity, "other code", "")
        lines = sum(other.cause == site.cause for other in self._sites)
        return site if lines < _MAX_SITES_OF_A_KIND else CodeLocation(site.activity, site.cause, "")

    def _count(self, site: CodeLocation, seconds: float, idle_share: float | None) -> str:
        """Returns the kind of window that the time fell in."""
        if self._settled_at > self._last_step_at:
            self._add(self._stages[AFTER_STEPS].setdefault(site, LocationTotals()), seconds, idle_share)
        return self._add(self._sites.get(site) or self._sites.setdefault(site, LocationTotals()), seconds, idle_share)

    @staticmethod
    def _add(totals: LocationTotals, seconds: float, idle_share: float | None) -> str:
        totals.seconds += seconds
        if idle_share is None:
            return "unknown"
        if idle_share >= _CERTAIN:
            totals.idle_s += seconds * idle_share
            return "idle"
        if idle_share <= 1 - _CERTAIN:
            return "busy"
        totals.mixed_s += seconds
        totals.mixed_idle_s += seconds * idle_share
        return _MIXED

    def _count_long(self, histories: list[DeviceHistory], at: float, seconds: float, site: CodeLocation) -> None:
        """No sample could be taken for a while: native code held the interpreter lock, or the job was suspended."""
        if self._suspended_at > at - seconds:
            site = CodeLocation("host", "suspended by a signal", "")
        pieces = min(math.ceil(seconds / _PIECE_S), 1000)
        for piece in range(pieces):
            idle_share = _idle_share(histories, at - (piece + 0.5) * seconds / pieces)
            if idle_share is not None or not histories:
                self._count(site, seconds / pieces, idle_share)

    def _allowance_s(self, at: float) -> float:
        doublings = math.floor(math.log2(max((at - self._origin) / 10, 1)))
        return _FIRST_EXCERPTS_S + _FURTHER_EXCERPTS_S * doublings

    def _extend_excerpt(self, histories: list[DeviceHistory], at: float, place: CodeLocation | str) -> None:
        if self._excerpt and at - self._excerpt[-1][0] > MAX_DENSE_SAMPLE_GAP_S:
            self._close_excerpt(histories)
        self._excerpt.append((at, place))
        if at - self._excerpt[0][0] >= _MAX_EXCERPT_S:
            self._close_excerpt(histories)
            self._excerpt.append((at, place))

    def _close_excerpt(self, histories: list[DeviceHistory]) -> None:
        samples, self._excerpt = self._excerpt, []
        places = list(dict.fromkeys(place for _, place in samples))
        if not any(isinstance(place, CodeLocation) for place in places):
            return
        start, end, history = samples[0][0], samples[-1][0], histories[0]
        if end - start < _MIN_EXCERPT_S or self._excerpts_s >= self._allowance_s(start):
            return
        self._excerpts_s += end - start
        with history.lock:
            updates, powers = history.utilization.between(start, end), history.power.between(start, end)
            window_s, is_dated = history.utilization.window_s, history.is_power_dated

        def series(points: list[tuple[float, float]]) -> dict[str, list[float]]:
            return {
                "ms": [round(1e3 * (at - self._origin)) for at, _ in points],
                "values": [round(value, 2) for _, value in points],
            }

        instant = [(each.at, each.power_W) for each in powers if each.window_s <= INSTANT_WINDOW_S and is_dated]
        mean = [(each.at, each.power_W) for each in powers if each.window_s > INSTANT_WINDOW_S and is_dated]
        self._event_log.event(
            "excerpt",
            device=history.number,
            places=places,
            stack=series([(at, places.index(place)) for at, place in samples]),
            busy_share=series([(each.at, each.busy_share) for each in updates]),
            busy_window_s=window_s,
            instant_power_W=series(instant),
            mean_power_W=series(mean),
        )


def _idle_share(histories: list[DeviceHistory], at: float) -> float | None:
    shares = []
    for history in histories:
        with history.lock:
            if (share := history.utilization.window_around(at)) is not None:
                shares.append(share)
    return 1 - sum(shares) / len(shares) if shares else None
