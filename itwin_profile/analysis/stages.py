"""One call in three stages: its start-up, its steady state, and whatever follows the last step."""

from dataclasses import astuple
from functools import cached_property

from itwin_profile.analysis.idle import Attribution, LocationTime
from itwin_profile.analysis.results import weighted_mean
from itwin_profile.analysis.traces import Call
from itwin_profile.recording.profile import START_UP, LocationTotals, Sites, sites_from_json
from itwin_profile.recording.steps import (
    AFTER_STEPS,
    FIRST_STEPS,
    UNTIL_FIRST_STEP,
    UNTIL_STEADY,
    StepMark,
    StepRecord,
    quantile_s,
)

_MIN_STEADY_STEPS = 2
_SLOW_STEP = 2.0  # times the usual one


class Stages:
    """A call with too few steps has no steady state, and only its imports count as start-up."""

    def __init__(self, call: Call) -> None:
        self.call, profile = call, call.stream.profile
        self.record = record = StepRecord.from_profile(profile)
        self.sites = sites_from_json(profile.get("sites", []))
        self._until = {name: sites_from_json(each) for name, each in profile.get("stage_sites", {}).items()}
        has_steady = len(record.first) == FIRST_STEPS and record.marks and record.marks[-1].at > record.first[-1].at
        self.steady: StepMark | None = None  # its length, and what was done in it
        if has_steady and record.marks[-1].steps - record.first[-1].steps >= _MIN_STEADY_STEPS:
            steady = StepMark._make(end - start for start, end in zip(record.first[-1], record.marks[-1], strict=True))
            self.steady = steady if profile.get("samples") else steady._replace(samples=0)
            self.steady = self.steady if profile.get("tokens") else self.steady._replace(tokens=0)

    @cached_property
    def _usual_step_s(self) -> float:
        return max(
            quantile_s(self.record.step_bins, 0.5) or 0.0, self.steady.at / self.steady.steps if self.steady else 0
        )

    @property
    def _has_slow_first_steps(self) -> bool:
        first = self.record.first
        return bool(self.steady) and first[-1].at - first[0].at > _SLOW_STEP * (FIRST_STEPS - 1) * self._usual_step_s

    @property
    def startup_s(self) -> float | None:
        """Until the first step has ended, or the next ones too if they are slow."""
        return max(self.record.first[-1 if self._has_slow_first_steps else 0].at, 0.0) if self.record.first else None

    @cached_property
    def startup_sites(self) -> Sites:
        if not self.steady or (self.startup_s or 0) < _SLOW_STEP * self._usual_step_s:
            return {site: totals for site, totals in self.sites.items() if site.cause == START_UP}
        return self._until.get(UNTIL_STEADY if self._has_slow_first_steps else UNTIL_FIRST_STEP, {})

    @cached_property
    def whole(self) -> list[LocationTime]:
        """All of the call, with its start-up as one cause."""
        lines = self._after_startup.lines[:]
        for site, totals in self.startup_sites.items():
            idle_s = totals.idle_s + totals.mixed_idle_s
            lines.append(LocationTime(site._replace(cause=START_UP), totals.seconds, idle_s, 0.0, idle_s, idle_s))
        return lines

    @cached_property
    def judged(self) -> Attribution:
        """What findings are about: the steady state, or else all but the start-up."""
        if not self.steady or UNTIL_STEADY not in self._until:
            return self._after_startup
        return Attribution(self.call, _less(_less(self.sites, self._until[UNTIL_STEADY]), self.tail_sites))

    @property
    def judged_s(self) -> float:
        startup_s = sum(totals.seconds for totals in self.startup_sites.values())
        return self.steady.at if self.steady else max(self.call.duration_s - startup_s, 0.0)

    @property
    def tail_start_s(self) -> float:
        """The end of the last step. With no steady state there is no tail."""
        return self.record.marks[-1].at if self.steady else self.call.duration_s

    @property
    def judged_waiting_s(self) -> float | None:
        if not self.steady:
            return self.waiting_between(0.0, self.call.duration_s)
        return self.waiting_between(self.record.first[-1].at, self.tail_start_s)

    def waiting_between(self, start_s: float, end_s: float) -> float | None:
        """The mean over the call's GPUs."""
        return weighted_mean([(gpu.waiting_between(start_s, end_s), 1) for gpu in self.call.gpus])

    @property
    def tail_sites(self) -> Sites:
        return self._until.get(AFTER_STEPS, {}) if self.steady else {}

    @cached_property
    def _after_startup(self) -> Attribution:
        return Attribution(self.call, _less(self.sites, self.startup_sites))


def add_sites(first: Sites, second: Sites) -> Sites:
    both = {**first, **second}
    for site in first.keys() & second.keys():
        both[site] = LocationTotals(*map(sum, zip(astuple(first[site]), astuple(second[site]), strict=True)))
    return both


def _less(sites: Sites, part: Sites) -> Sites:
    rest = dict(sites)
    for site in sites.keys() & part.keys():
        pairs = zip(astuple(sites[site]), astuple(part[site]), strict=True)
        rest[site] = LocationTotals(*(max(whole - some, 0) for whole, some in pairs))
    return {site: totals for site, totals in rest.items() if totals.seconds > 1e-9}
