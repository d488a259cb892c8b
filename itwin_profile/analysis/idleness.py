"""`Idleness`: a rank's idle time at some of its lines, and the finding that it makes."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from itwin_profile.analysis.advice import at_line, finding, judged_span, quote, speedup_without, whose
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.common.arithmetic import grouped, times
from itwin_profile.common.kinds import KINDS, matters
from itwin_profile.recording.lines import CodeLocation

_RECOVERED = 0.97  # of the idle time. Handing batches over, or replaying a graph, takes a little too.
_NOTED_SHARE = 0.3  # of a finding's seconds, from which a further line is named
_ESTIMATED_SHARE = 0.3
# Lines are taken to have run once if all but the ends of their time lies within a small part of the span.
_ENDS = (0.05, 0.95)
_MAX_ONCE_SHARE = 0.4


class Idleness:
    """`least_s` is what other evidence proves of it."""

    def __init__(self, rank: RankData, matches: Callable[[CodeLocation], bool], least_s: float = 0.0) -> None:
        self.rank, self.lines = rank, [line for line in rank.judged_lines if matches(line.site)]
        self.least_s = max(rank.least_idle_s(matches), least_s)
        self.seconds = max(sum(line.idle_s for line in self.lines), least_s)
        self.host_s = sum(line.seconds for line in self.lines)

    def matters(self, kind: str) -> bool:
        """An estimate that rests on no reading is no ground for advice."""
        is_proved = self.least_s >= KINDS[kind].min_share / 2 * self.rank.judged_s
        return bool(self.lines) and matters(kind, self.seconds, self.rank.judged_s) and is_proved

    @cached_property
    def worst(self) -> CodeLocation:
        by_site = grouped(self.lines, lambda line: line.site)
        return max(by_site, key=lambda site: sum(line.idle_s + 1e-6 * line.seconds for line in by_site[site]))

    @cached_property
    def came_once(self) -> bool:
        """Whether it lies in one stretch, so that a longer job would not have more of it."""
        if len(self.rank.judged_spans) > 1 or self.rank.judged[0].cycle_ends:
            return False
        span = self.rank.judged_spans[0]
        times_s, seconds = span.call.tallies.line_times({line.site for line in self.lines}, span.start_s, span.end_s)
        if not seconds.any():
            return False
        first_s, last_s = times_s[np.searchsorted(np.cumsum(seconds) / seconds.sum(), _ENDS)]
        return bool(last_s - first_s < _MAX_ONCE_SHARE * span.seconds)

    def evidence(self, doing: str) -> str:
        share = f"{min(self.seconds / self.rank.judged_s, 1):.0%}"
        if sum(line.estimated_idle_s for line in self.lines) > _ESTIMATED_SHARE * self.seconds:
            share = f"an estimated {share}"
        where = quote(self.rank, self.worst.location)
        if self.worst.inside:
            where = f"{self.worst.location}, mostly inside {quote(self.rank, self.worst.inside)}"
        for location, own in grouped(self.lines, lambda line: line.site.location).items():
            if location != self.worst.location and sum(line.idle_s for line in own) >= _NOTED_SHARE * self.seconds:
                where += f", and at {location}"
        once = " That was in one stretch, so it may not come again." if self.came_once else ""
        return f"{whose(self.rank)} sat idle {doing} for {share} of {judged_span(self.rank)} ({where}).{once}"

    def finding(self, kind: str, evidence: str, advice: str, gain_s: float = math.inf, line: str = "") -> Finding:
        """`gain_s` is the most that the advice can save."""
        gain_s = 0.0 if self.came_once else min(_RECOVERED * self.seconds, gain_s)
        speedup, energy_J = speedup_without(gain_s, self.rank.judged_s), times(self.rank.idle_power_W, self.seconds)
        found = finding(kind, self.rank.rank, evidence, advice, self.seconds, energy_J, speedup=speedup)
        return at_line(found, self.rank, line or self.worst.inside or self.worst.location)
