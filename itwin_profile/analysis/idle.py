"""Shares the GPU's idle time out among the lines of code. docs/idle-causes.md has the method."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from itwin_profile.analysis.results import Cause
from itwin_profile.analysis.traces import Call, grouped
from itwin_profile.messages import Site
from itwin_profile.recording.usage import SiteTotals

# How likely an activity is to leave the GPU idle, before the power readings have their say.
_PRIOR_IDLENESS = {"host": 0.7, "collective": 0.6, "compute": 0.2}
_PRIOR_READINGS = 6
# A reading averages over about as long as a short stall lasts, which halves the contrast between lines.
_SHARPENING = 2.5
_ESTIMATED_SHARE = 0.3
_LEAST_SHARE, _MOST_CAUSES = 0.005, 12


class Spent(NamedTuple):
    site: Site
    seconds: float
    idle_s: float
    estimated_idle_s: float  # the part of idle_s that is inferred from partly idle windows


def attribute(call: Call) -> list[Spent]:
    profile = call.stream.profile
    sites = [(Site(*each["site"]), SiteTotals(**each["totals"])) for each in profile.get("sites", [])]
    low_W, high_W = profile.get("mixed_power_range_W") or (0.0, 0.0)
    estimates = _share_out_mixed_windows(sites, low_W, high_W)
    return [
        Spent(site, totals.seconds, totals.idle_s + estimate, estimate)
        for (site, totals), estimate in zip(sites, estimates, strict=True)
    ]


def _share_out_mixed_windows(sites: list[tuple[Site, SiteTotals]], low_W: float, high_W: float) -> list[float]:
    """Give the idle time of partly idle windows to the lines at which the power was lowest."""
    # Waiting for the GPU means that it has work.
    room_s = np.array([totals.mixed_s if site.activity in _PRIOR_IDLENESS else 0.0 for site, totals in sites])
    idle_s = sum(totals.mixed_idle_s for _, totals in sites)
    if not room_s.any():
        return [0.0] * len(sites)
    idleness = np.array([_idleness(site, totals, low_W, high_W) for site, totals in sites])
    low, high = -1.0, 2.0
    for _ in range(30):  # Bisect for the level at which the shares add up to what the sensor saw.
        level = (low + high) / 2
        shares_s = room_s * np.clip(_SHARPENING * (idleness - level), 0, 1)
        low, high = (level, high) if shares_s.sum() > idle_s else (low, level)
    return [float(seconds) for seconds in shares_s]


def _idleness(site: Site, totals: SiteTotals, low_W: float, high_W: float) -> float:
    prior = _PRIOR_IDLENESS.get(site.activity, 0.0)
    if not totals.power_readings or high_W < 1.2 * low_W or high_W == low_W:
        return prior
    seen = (high_W - totals.power_sum_W / totals.power_readings) / (high_W - low_W)
    return (seen * totals.power_readings + prior * _PRIOR_READINGS) / (totals.power_readings + _PRIOR_READINGS)


def group_key(site: Site) -> tuple[str, str]:
    """A function of the user's is one cause, whichever of its lines runs."""
    is_named_cause = " " in site.cause or site.cause in ("checkpointing", "logging", "compilation")
    return site.cause, site.location if is_named_cause else site.location.rpartition(":")[0]


def rank_causes(spent: Iterable[Spent], duration_s: float, ranks: int = 1, idle_only: bool = True) -> list[Cause]:
    """The longest first. Over several ranks the seconds are their mean, so that they compare with the duration."""

    def seconds_of(items: Iterable[Spent]) -> float:
        return sum(each.idle_s if idle_only else each.seconds for each in items)

    causes = []
    for (cause, _), items in grouped(spent, lambda each: group_key(each.site)).items():
        seconds = seconds_of(items)
        if seconds / ranks >= max(_LEAST_SHARE * duration_s, 0.05):
            by_line = grouped(items, lambda each: (each.site.location, each.site.inside))
            location, inside = max(by_line, key=lambda line: seconds_of(by_line[line]))
            is_estimate = idle_only and sum(each.estimated_idle_s for each in items) > _ESTIMATED_SHARE * seconds
            causes.append(Cause(cause, location, seconds / ranks, inside or None, is_estimate))
    return sorted(causes, key=lambda cause: -cause.seconds)[:_MOST_CAUSES]
