"""Shares the GPU's idle time out among the lines of code. docs/sensors.md has the method."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from itwin_profile.analysis.excerpts import Estimate, PowerScale, estimate_idle_shares, excerpts_after
from itwin_profile.analysis.results import Cause
from itwin_profile.analysis.thresholds import MIN_COPY_BYTES_PER_S
from itwin_profile.common.arithmetic import grouped
from itwin_profile.recording.lines import (
    COPY_TO_GPU,
    DATA_LOADING,
    GARBAGE_COLLECTION,
    START_UP,
    TOP_LEVEL,
    CodeLocation,
    LocationTotals,
    Sites,
    total_idle_s,
)
from itwin_profile.recording.profile import MAX_IDLE_SHARE_OF_LIMIT, MIN_IDLE_SHARE_OF_LIMIT, USUAL_POWER_PERIOD_S
from itwin_profile.recording.steps import FIRST_STEPS, GPUTimes
from itwin_profile.timeline.stages import Stages
from itwin_profile.timeline.traces import Array, Trace

# How likely an activity is to leave the GPU idle. It decides only what the sensors cannot.
_PRIOR_IDLENESS = {"host": 0.7, "collective": 0.6, "wait": 0.7, "copy": 0.3, "compute": 0.2}
_KNOWN_CAUSE_BONUS = 0.4  # Any line of the user's may be a wait for the GPU. Loading and saving are not.
_MAX_PRIOR = _PRIOR_IDLENESS["host"] + _KNOWN_CAUSE_BONUS
_PRIOR_READINGS = 6
_PRIOR_SD = 0.3
_SHARPENING = 2.5
_SDS_FOR_ADVICE = 2.3
_SDS_IN_RANGE = 3.5
_INSTANT_SHARE_OF_PERIOD = 0.25  # as on the A100 and H100
_MAX_IDLE_SHARE_OF_WAIT = 0.25
_ESTIMATED_SHARE = 0.3
_MIN_SHARE = 0.005
_MAX_CAUSES = 12
_MAX_CACHED_FITS = 256
_fits: dict[tuple[Path, float, float], list[Estimate]] = {}  # A live view asks each second.


class LocationTime(NamedTuple):
    """The training thread's time at one line, and the GPU's idle time meanwhile."""

    site: CodeLocation
    seconds: float
    idle_s: float
    estimated_idle_s: float  # the part of idle_s that is inferred from partly idle windows
    min_idle_s: float
    max_idle_s: float

    @property
    def is_wait(self) -> bool:
        """Whether the host only waited for the GPU's kernels there, as it does before a blocking copy too."""
        return self.site.activity in ("gpu_wait", "copy") and self.idle_s < _MAX_IDLE_SHARE_OF_WAIT * self.seconds


class Attribution:
    """Idle windows count for their lines. The idle time of partly idle windows is estimated, with a range."""

    def __init__(self, stages: Stages, sites: Sites, gpu_times: GPUTimes | None) -> None:
        self._sites = _with_timed_loading(sites, gpu_times)
        certain_s = sum(totals.idle_s for totals in self._sites.values())
        self._mixed_idle_s = max(total_idle_s(sites) - certain_s, 0.0)
        self.lines = self._attribute(stages) if sites else []

    def least_idle_s(self, matches: Callable[[CodeLocation], bool]) -> float:
        """What the readings prove of some lines together. That can exceed the sum of their own least times."""
        if not (is_chosen := np.array([matches(site) for site in self._sites], bool)).any():
            return 0.0
        certain_s = sum(totals.idle_s for site, totals in self._sites.items() if matches(site))
        return certain_s + self._likely.range_s(is_chosen, self._mixed_idle_s)[0]

    def _attribute(self, stages: Stages) -> list[LocationTime]:
        sites, idle_s = self._sites, self._mixed_idle_s
        by_site = {site: estimate for estimate in (_estimates(stages) if idle_s else ()) for site in estimate.sites}
        shares, sds = np.array([by_site[site][1:] if site in by_site else (0.5, np.inf) for site in sites]).T
        room_s = _room_s(stages, sites, idle_s, shares - _SDS_FOR_ADVICE * sds)
        by_power = stages.call.stream.profile.get("idleness_by_power")
        priors = np.array([_prior(site, totals, by_power) for site, totals in sites.items()])

        # A fit that contradicts the utilisation is less sure than it claims.
        sds *= next(
            factor
            for factor in (1, 2, 4, np.inf)
            if factor == np.inf or _bound(room_s, shares, factor * sds).allows(idle_s)
        )
        self._likely, possible = _bound(room_s, shares, sds), _bound(room_s, shares, sds, _SDS_IN_RANGE)
        weights = 1 / (1 + (sds / _PRIOR_SD) ** 2)
        estimates_s = _fill(idle_s, room_s, weights * shares, 1 - weights, priors, *self._likely)
        lines = []
        for index, (site, totals) in enumerate(sites.items()):
            estimate_s = float(estimates_s[index])
            least_s, most_s = possible.range_s(np.arange(len(sites)) == index, idle_s)
            bounds_s = (totals.idle_s + min(least_s, estimate_s), totals.idle_s + max(most_s, estimate_s))
            lines.append(LocationTime(site, totals.seconds, totals.idle_s + estimate_s, estimate_s, *bounds_s))
        return lines


def _room_s(stages: Stages, sites: Sites, idle_s: float, least_shares: Array) -> Array:
    """How much of the partly idle windows' idle time each line can have.

    A host that waits for the GPU has given it work. So such a line gets only what no other has room for, or what
    it may have spent on a copy, during which no kernel runs.
    """
    mixed_s = np.array([totals.mixed_s for totals in sites.values()])
    is_copy = np.array([site.activity == "copy" for site in sites])
    is_wait = is_copy | [site.activity == "gpu_wait" for site in sites]
    room_s = np.where(is_wait & ~(is_copy & (least_shares > 0)), 0.0, mixed_s)
    loader = stages.record.loader
    batches_s = np.inf
    if loader is not None and loader.step_bytes is not None:
        batches_s = loader.step_bytes * stages.call.progress.steps / MIN_COPY_BYTES_PER_S
    is_upload = np.array([site.cause == COPY_TO_GPU for site in sites])
    room_s = np.where(is_upload, np.maximum(room_s, np.minimum(mixed_s, batches_s)), room_s)
    unplaced_s, spare_s = idle_s - room_s.sum(), mixed_s - room_s
    if unplaced_s > _sampling_error_s(float(room_s.sum())) and spare_s.any():
        room_s = room_s + spare_s * min(unplaced_s / spare_s.sum(), 1.0)
    return np.asarray(room_s)


def _with_timed_loading(sites: Sites, gpu_times: GPUTimes | None) -> Sites:
    """CUDA events make the idle time of data loading certain, where they timed nearly all of that loading.

    They see one stream, and not what runs between them. So they cannot find more idle time than the sensor did.
    """
    loading = {site: totals for site, totals in sites.items() if site.cause == DATA_LOADING}
    mixed_s = sum(totals.mixed_s for totals in loading.values())
    sampled_s = sum(totals.seconds for totals in loading.values())
    if gpu_times is None or not gpu_times.fetching_s or not mixed_s:
        return sites
    if sampled_s > gpu_times.fetching_s + 2 * _sampling_error_s(gpu_times.fetching_s):
        return sites
    unplaced_s = gpu_times.loading_s - sum(totals.idle_s for totals in loading.values())
    unplaced_s = min(max(unplaced_s, 0.0), sum(totals.mixed_idle_s for totals in sites.values()))
    timed = dict(sites)
    for site, totals in loading.items():
        idle_s = totals.idle_s + unplaced_s * totals.mixed_s / mixed_s
        timed[site] = LocationTotals(seconds=max(totals.seconds, idle_s), idle_s=idle_s)
    return timed


class _Bounds(NamedTuple):
    """The least and the most idle time at each line, in partly idle windows."""

    low_s: Array
    high_s: Array

    def allows(self, idle_s: float) -> bool:
        return bool(self.low_s.sum() <= 1.1 * idle_s and self.high_s.sum() >= 0.9 * idle_s)

    def range_s(self, chosen: Array, idle_s: float) -> tuple[float, float]:
        """For some lines together, given the total. What the other lines cannot take must be at these."""
        others_s = float(self.high_s[~chosen].sum())
        least_s = max(self.low_s[chosen].sum(), idle_s - others_s - _sampling_error_s(others_s))
        return float(least_s), float(min(self.high_s[chosen].sum(), idle_s - self.low_s[~chosen].sum()))


def _bound(room_s: Array, shares: Array, sds: Array, count: float = _SDS_FOR_ADVICE) -> _Bounds:
    return _Bounds(*(room_s * np.clip(shares + sign * count * sds, 0, 1) for sign in (-1, 1)))


def _fill(
    idle_s: float, room_s: Array, fitted: Array, trust: Array, priors: Array, low_s: Array, high_s: Array
) -> Array:
    """Bisect for the level at which the lines' idle times add up to what the sensor saw.

    Each line's share is its `fitted` part, and a part that follows its prior as far as that has `trust`.
    """
    low, high = -100.0, 100.0
    for _ in range(40):
        level = (low + high) / 2
        estimates_s = np.clip(room_s * (fitted + trust * _SHARPENING * (priors - level)), low_s, high_s)
        low, high = (level, high) if estimates_s.sum() > idle_s else (low, level)
    return np.asarray(estimates_s)


def _estimates(stages: Stages) -> list[Estimate]:
    stream, gpus = stages.call.stream, stages.call.gpus
    if not (excerpts_s := stream.profile.get("excerpts_s")) or not gpus:
        return []
    key = (stream.files.events, stream.start.unix_time, excerpts_s)
    if key not in _fits:
        if len(_fits) >= _MAX_CACHED_FITS:
            _fits.clear()
        excerpts = [excerpt for excerpt in stream.read_excerpts() if excerpt["device"] == gpus[0].device["number"]]
        if len(stages.first_steps) == FIRST_STEPS:
            # The one rise from an idle start-up to training would outweigh all that the steps show.
            excerpts = excerpts_after(excerpts, stages.first_steps[-1].at) or excerpts
        _fits[key] = estimate_idle_shares(excerpts, _power_scale(gpus[0])) if excerpts else []
    return _fits[key]


def _power_scale(trace: Trace) -> PowerScale | None:
    levels, sensors = trace.profile
    if not levels.lowest_W or trace.device["shared"]:
        return None
    if levels.idle_W:
        idle_W = (levels.idle_W, levels.idle_W)
    elif limit_W := trace.device.get("default_power_limit_W"):
        idle_W = (MIN_IDLE_SHARE_OF_LIMIT * limit_W, MAX_IDLE_SHARE_OF_LIMIT * limit_W)
    else:
        idle_W = (0.0, np.inf)
    period_s = sensors.power_period_s or USUAL_POWER_PERIOD_S
    instant_s = period_s if sensors.instant_power_is_mean else period_s * _INSTANT_SHARE_OF_PERIOD
    return PowerScale(idle_W, instant_s, sensors.power_window_s)


def _prior(
    site: CodeLocation, totals: LocationTotals, by_power: Mapping[CodeLocation, tuple[float, int]] | None
) -> float:
    """`by_power` is of a recording without excerpts: how idle each line was by its power, and in how many readings."""
    prior = _PRIOR_IDLENESS.get(site.activity, 0.0)
    if by_power is not None:
        seen, readings = by_power.get(site, (0.0, 0))
        return (seen * readings + prior * _PRIOR_READINGS) / (readings + _PRIOR_READINGS)
    if site.activity == "host" and site.has_known_cause:
        prior += _KNOWN_CAUSE_BONUS
    # A long stall reaches into partly idle windows only with its ends, which are much like the rest of it.
    return (prior * totals.mixed_s + _MAX_PRIOR * totals.idle_s) / (totals.seconds or 1.0)


def group_key(site: CodeLocation) -> tuple[str, str]:
    """A function of the user's is one cause, whichever of its lines runs."""
    if site.cause in (START_UP, GARBAGE_COLLECTION):
        return site.cause, ""
    is_by_line = site.has_known_cause or site.cause == TOP_LEVEL
    return site.cause, site.location if is_by_line else site.location.rpartition(":")[0]


def rank_causes(
    spent: Iterable[LocationTime],
    duration_s: float,
    ranks: int = 1,
    idle_only: bool = True,
    sources: Mapping[str, str] = {},
) -> list[Cause]:
    """The longest first. Over several ranks the seconds are their mean, so that they compare with the duration."""

    def seconds_of(items: Iterable[LocationTime]) -> float:
        return sum(line.idle_s if idle_only else line.seconds for line in items)

    causes = []
    for (cause, _), items in grouped(spent, lambda line: group_key(line.site)).items():
        seconds = seconds_of(items)
        if seconds / ranks >= max(_MIN_SHARE * duration_s, 0.05):
            by_line = grouped(items, lambda line: (line.site.location, line.site.inside))
            location, inside = max(by_line, key=lambda line: seconds_of(by_line[line]))
            is_estimate = idle_only and sum(line.estimated_idle_s for line in items) > _ESTIMATED_SHARE * seconds
            least_s, most_s = _widened(items, ranks) if idle_only else (None, None)
            source = sources.get(inside or location) or None
            causes.append(Cause(cause, location, seconds / ranks, inside or None, is_estimate, least_s, most_s, source))
    return sorted(causes, key=lambda cause: -cause.seconds)[:_MAX_CAUSES]


def _widened(items: list[LocationTime], ranks: int) -> tuple[float, float]:
    """The lines' range, with the error that comes from knowing their time only from samples."""
    low_s, high_s = sum(line.min_idle_s for line in items), sum(line.max_idle_s for line in items)
    error_s = _sampling_error_s(high_s)
    return max(low_s - error_s, 0.0) / ranks, (high_s + error_s) / ranks


def _sampling_error_s(seconds: float) -> float:
    return 0.05 * seconds + 0.3 * float(np.sqrt(seconds))
