"""Records excerpts of dense stack samples beside the fine readings. `analysis/excerpts.py` fits them.

A sensor's window is often longer than a step, and then cannot tell by itself which line the GPU waited for.
"""

import math

from itwin_profile.recording.lines import MAX_DENSE_SAMPLE_GAP_S, CodeLocation
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import INSTANT_WINDOW_S
from itwin_profile.sampler.event_log import EventLog

MIXED = "mixed"  # a window in which the GPU was partly idle

_MIN_EXCERPT_S = 1.0  # the longest window of a sensor
_MAX_EXCERPT_S = 5.0
_FIRST_EXCERPTS_S = 20.0  # Excerpts may cover this much of a call,
_FURTHER_EXCERPTS_S = 12.0  # and this much more each time that its age doubles.
_DENSE_FOR_S = 5.0  # after the last sample that needed it
_YOUNG_S = 8.0  # A younger call may end before sparse samples add up.
_MAX_MOVES_PER_SAMPLE = 0.33  # With more, the samples are too far apart to show how long each line takes.
_AVERAGED_SAMPLES = 40


class ExcerptLog:
    """Decides when dense samples are worth their cost. `recorded_s` is what a previous sampler has recorded."""

    def __init__(self, origin: float, event_log: EventLog, recorded_s: float) -> None:
        self._origin, self._event_log = origin, event_log
        self.recorded_s = recorded_s
        self._excerpt: list[tuple[float, CodeLocation | str]] = []  # Outside mixed windows, the line is of no interest.
        self._mixed_at = self._blurred_at = -math.inf
        self._sampled_at = origin
        self._last_site: CodeLocation | None = None
        self._moves_per_sample = 0.0  # a moving average

    @property
    def wants_dense_samples(self) -> bool:
        has_room = self.recorded_s < self._allowance_s(self._sampled_at)
        is_young = self._sampled_at - self._origin < _YOUNG_S
        needed_at = self._mixed_at if is_young else min(self._mixed_at, self._blurred_at)
        return has_room and self._sampled_at - needed_at < _DENSE_FOR_S

    def add(self, histories: list[DeviceHistory], at: float, site: CodeLocation, window: str) -> None:
        """Add a stack sample, with the kind of window that it fell in."""
        self._moves_per_sample += (int(site != self._last_site) - self._moves_per_sample) / _AVERAGED_SAMPLES
        self._sampled_at, self._last_site = at, site
        if window == MIXED:
            self._mixed_at = at
        if self._moves_per_sample > _MAX_MOVES_PER_SAMPLE:
            self._blurred_at = at
        self._extend(histories, at, site if window == MIXED else window)

    def _allowance_s(self, at: float) -> float:
        doublings = math.floor(math.log2(max((at - self._origin) / 10, 1)))
        return _FIRST_EXCERPTS_S + _FURTHER_EXCERPTS_S * doublings

    def _extend(self, histories: list[DeviceHistory], at: float, place: CodeLocation | str) -> None:
        if self._excerpt and at - self._excerpt[-1][0] > MAX_DENSE_SAMPLE_GAP_S:
            self.close(histories)
        self._excerpt.append((at, place))
        if at - self._excerpt[0][0] >= _MAX_EXCERPT_S:
            self.close(histories)
            self._excerpt.append((at, place))

    def close(self, histories: list[DeviceHistory]) -> None:
        samples, self._excerpt = self._excerpt, []
        places = list(dict.fromkeys(place for _, place in samples))
        if not any(isinstance(place, CodeLocation) for place in places):
            return
        start, end, history = samples[0][0], samples[-1][0], histories[0]
        if end - start < _MIN_EXCERPT_S or self.recorded_s >= self._allowance_s(start):
            return
        self.recorded_s += end - start
        with history.lock:
            updates, powers = history.utilization.between(start, end), history.power.between(start, end)
            window_s, is_dated = history.utilization.window_s, history.is_power_dated

        def series(points: list[tuple[float, float]]) -> dict[str, list[float]]:
            return {
                "ms": [round(1e3 * (at - self._origin)) for at, _ in points],
                "values": [round(value, 2) for _, value in points],
            }

        instant = [(point.at, point.power_W) for point in powers if point.window_s <= INSTANT_WINDOW_S and is_dated]
        mean = [(point.at, point.power_W) for point in powers if point.window_s > INSTANT_WINDOW_S and is_dated]
        self._event_log.event(
            "excerpt",
            device=history.number,
            places=places,
            stack=series([(at, places.index(place)) for at, place in samples]),
            busy_share=series([(point.at, point.busy_share) for point in updates]),
            busy_window_s=window_s,
            instant_power_W=series(instant),
            mean_power_W=series(mean),
        )
