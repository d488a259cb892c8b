"""Sets the training thread's stack samples against the GPU's idle time. docs/idle-causes.md has the method."""

from collections import deque
from dataclasses import asdict
from statistics import fmean
from typing import Any

from itwin_profile.messages import Site, StackSample
from itwin_profile.recording.usage import SiteTotals
from itwin_profile.sampler.gauge import Gauge

_MOST_SITES = 300
_CERTAIN = 0.97  # A window this idle, or this busy, was so throughout.
_INSTANT_POWER_S = 0.025  # What an instantaneous power reading averages over.


class IdleAccount:
    """`profile` is the last that a dead sampler wrote."""

    def __init__(self, profile: dict[str, Any]) -> None:
        self._waiting: deque[StackSample] = deque()
        self._sites = {Site(*each["site"]): SiteTotals(**each["totals"]) for each in profile.get("sites", [])}
        self._power_range_W: list[float] = profile.get("mixed_power_range_W", [])

    def add(self, samples: list[StackSample]) -> None:
        self._waiting.extend(samples)

    def settle(self, gauges: list[Gauge], until: float) -> None:
        while self._waiting and self._waiting[0].at <= until:
            at, seconds, site = self._waiting.popleft()
            if site not in self._sites and len(self._sites) >= _MOST_SITES:
                site = Site(site.activity, "other code", "")
            totals = self._sites.get(site) or self._sites.setdefault(site, SiteTotals())
            totals.seconds += seconds
            shares, powers = [], []
            for gauge in gauges:
                with gauge.lock:
                    if (share := gauge.utilization.busy_share_around(at)) is not None:
                        shares.append(share)
                        powers.append(gauge.utilization.power_just_after(at, _INSTANT_POWER_S))
            if shares:
                self._count(totals, seconds, 1 - sum(shares) / len(shares), powers)

    def snapshot(self) -> dict[str, Any]:
        sites = [{"site": site, "totals": asdict(totals)} for site, totals in self._sites.items()]
        return {"sites": sites, "mixed_power_range_W": self._power_range_W}

    def _count(self, totals: SiteTotals, seconds: float, idle_share: float, powers: list[float | None]) -> None:
        if idle_share >= _CERTAIN:
            totals.idle_s += seconds * idle_share
        elif idle_share > 1 - _CERTAIN:
            totals.mixed_s += seconds
            totals.mixed_idle_s += seconds * idle_share
            if known := [power_W for power_W in powers if power_W is not None]:
                totals.power_readings += 1
                totals.power_sum_W += (power_W := fmean(known))
                self._power_range_W = [min([power_W, *self._power_range_W]), max([power_W, *self._power_range_W])]
