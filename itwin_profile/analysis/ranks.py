"""One rank's calls, taken together."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from itwin_profile.analysis.idle import Attribution, LocationTime, rank_causes
from itwin_profile.analysis.results import Failure, RankSummary
from itwin_profile.common.arithmetic import ratio, total, weighted_mean
from itwin_profile.identity.job import Job
from itwin_profile.recording.events import OUTSIDE
from itwin_profile.recording.lines import START_UP, CodeLocation, Sites, add_sites
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.recording.steps import StepMark
from itwin_profile.timeline import gpus as timeline
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Span
from itwin_profile.timeline.stages import Stages, startup_spans
from itwin_profile.timeline.traces import Trace


class TimeBudget(NamedTuple):
    """Where a GPU's time went, on average. The rest is work. None is unknown."""

    idle_s: float | None = None
    waiting_s: float | None = None
    unmeasured_s: float | None = None


def time_budget(calls: Iterable[Call], length_s: float) -> TimeBudget:
    return span_budget(timeline.whole(calls), length_s)


def span_budget(spans: list[Span], length_s: float) -> TimeBudget:
    """The GPUs' shares of the spans, as parts of `length_s`."""
    usage = timeline.usage(spans)
    if not usage.busy_covered_s:
        return TimeBudget()
    scale = length_s / usage.gpu_s
    knows_waiting = any(trace.waiting_s is not None for span in spans for trace in span.call.gpus)
    return TimeBudget(
        scale * usage.idle_s, scale * usage.waiting_s if knows_waiting else None, scale * usage.unmeasured_s
    )


class RankData:
    """One rank's calls, and the figures that summaries and findings share."""

    def __init__(self, calls: list[Call], job: Job) -> None:
        self.calls, self._job = calls, job
        self.rank = calls[0].rank or 0
        self.group = self.rank - calls[-1].stream.global_rank  # the first of the ranks that it steps with
        self.duration_s = sum(call.duration_s for call in calls)
        self.gpus: list[Trace] = [trace for call in calls for trace in call.gpus]
        self.stages = [Stages(call) for call in calls]

    # Its stages

    @property
    def startup_s(self) -> float | None:
        return total(span.seconds for span in startup_spans(self.stages))

    @property
    def startup_sites(self) -> Sites:
        count = len(startup_spans(self.stages))
        if not count:
            return add_sites(*(stages.startup_sites for stages in self.stages))
        *earlier, stepping = self.stages[:count]
        return add_sites(*(stages.sites for stages in earlier), stepping.startup_sites)

    @cached_property
    def judged(self) -> list[Stages]:
        """The calls that findings are about: those with a steady state, if any has one."""
        return [stages for stages in self.stages if stages.steady] or self.stages

    @cached_property
    def judged_spans(self) -> list[Span]:
        return [span for stages in self.judged for span in stages.judged_spans]

    @cached_property
    def judged_s(self) -> float:
        return sum(span.seconds for span in self.judged_spans)

    @cached_property
    def judged_budget(self) -> TimeBudget:
        return span_budget(self.judged_spans, self.judged_s)

    @property
    def has_steady_state(self) -> bool:
        return self.judged[0].steady is not None

    # Its lines

    @cached_property
    def sources(self) -> dict[str, str]:
        return {line: text for call in self.calls for line, text in call.sources.items()}

    @cached_property
    def spent(self) -> list[LocationTime]:
        """All of its time, with the start-up as one cause."""
        lines = []
        for stages in self.stages:
            lines += self._after_startup[stages].lines
            for site, totals in stages.startup_sites.items():
                idle_s = totals.idle_s + totals.mixed_idle_s
                lines.append(LocationTime(site._replace(cause=START_UP), totals.seconds, idle_s, 0.0, idle_s, idle_s))
        return lines

    @cached_property
    def judged_lines(self) -> list[LocationTime]:
        return [line for attribution in self._judged for line in attribution.lines]

    def has_called(self, function: str) -> bool:
        """Whether a stack sample showed one of the `TELLING_FUNCTIONS`."""
        return any(function in stages.record.functions for stages in self.stages)

    def least_idle_s(self, matches: Callable[[CodeLocation], bool]) -> float:
        return sum(attribution.least_idle_s(matches) for attribution in self._judged)

    @cached_property
    def _after_startup(self) -> dict[Stages, Attribution]:
        return {
            stages: Attribution(stages, stages.sites_after_startup, stages.record.gpu_times) for stages in self.stages
        }

    @cached_property
    def _judged(self) -> list[Attribution]:
        if self.has_steady_state:
            return [Attribution(stages, stages.steady_sites, stages.steady_gpu_times) for stages in self.judged]
        return list(self._after_startup.values())

    # How it went

    @cached_property
    def progress(self) -> StepMark:
        return StepMark._make(map(sum, zip(*(call.progress for call in self.calls), strict=True)))

    @property
    def outcome(self) -> str | None:
        """That of its last call."""
        return self._job.outcome_of(self.calls[-1].stream)

    @property
    def is_damaged(self) -> bool:
        return any(call.stream.damaged_files for call in self.calls)

    @property
    def is_complete(self) -> bool:
        """Whether all of it is recorded. A call that a later attempt has replaced may have been cut off."""
        last = [call for call in self.calls if self._job.facts_of(call.stream) in self._job.last_attempt]
        was_cut_off = self._job.outcome != "returned" and any(call.stream.outcome == "killed" for call in last)
        return all(call.is_complete for call in last) and not was_cut_off and not self.is_damaged

    @property
    def has_stopped_early(self) -> bool:
        """Whether its last call was killed, as against ended or still running."""
        return self.outcome == "killed" or (self.outcome is not None and not self.calls[-1].is_complete)

    @property
    def has_ended_well(self) -> bool:
        """Whether it has returned, in a job that has not failed."""
        return self.outcome == "returned" and self._job.outcome in ("returned", None)

    @property
    def has_not_trained(self) -> bool:
        """Whether it made no step, in a job that has not ended well either."""
        return not self.progress.steps and (self._job.outcome != "returned" or self.has_stopped_early)

    @property
    def among_peers(self) -> "RankData | None":
        """Only the calls in which it trained together with other ranks."""
        starts = ((call, call.stream.start) for call in self.calls)
        calls = [call for call, start in starts if start.rank.world_size > 1 and start.strategy != OUTSIDE]
        if len(calls) == len(self.calls):
            return self
        return RankData(calls, self._job) if calls else None

    # Its GPUs

    @cached_property
    def uses_gpu(self) -> bool:
        """Whether it holds memory on a GPU, or one read as busy. Small kernels can round to 0% utilisation."""
        return any(trace.device.get("confirmed") or (trace["utilization_percent"] > 0).any() for trace in self.gpus)

    @property
    def peak_memory_share(self) -> float | None:
        """Of its fullest GPU's memory."""
        peaks = ((np.fmax.reduce(trace["memory_used_MiB"], initial=0), trace.device) for trace in self.gpus)
        shares = [ratio(float(peak_MiB), device.get("memory_total_MiB")) for peak_MiB, device in peaks]
        return max(filter(None, shares), default=None)

    @property
    def cores_in_use(self) -> float | None:
        """By its trainer and that one's children, in the span that is judged."""
        means = []
        for span in self.judged_spans:
            host = span.call.host
            is_inside = (host["elapsed_s"] > span.start_s + 1) & (host["elapsed_s"] <= span.end_s + 1)
            amount, seconds = host.integral("cpu_utilization_percent", is_inside)
            means.append((ratio(amount / 100, seconds), seconds))
        return weighted_mean(means)

    @property
    def working_s(self) -> float:
        """The time in which its GPU was neither idle nor waiting."""
        summary = self.summary
        return self.duration_s - (total([summary.idle_s, summary.waiting_s, summary.unmeasured_s]) or 0.0)

    @property
    def idle_power_W(self) -> float | None:
        """That of the rank's GPUs with a context open, or else the lowest that they were seen to draw."""
        levels = [trace.profile.power for trace in max(self.calls, key=lambda call: call.duration_s).gpus]
        return total(power.idle_W or power.lowest_W for power in levels)

    @cached_property
    def summary(self) -> RankSummary:
        usage = timeline.usage(timeline.whole(self.calls))
        budget, last = time_budget(self.calls, self.duration_s), self.calls[-1].stream
        collective_s = sum(line.seconds for line in self.spent if line.site.activity == "collective")
        failure = last.last("failure") if self.outcome == "raised" else None
        return RankSummary(
            rank=self.rank,
            host=last.start.host,
            complete=self.is_complete,
            duration_s=self.duration_s,
            gpu_energy_J=usage.energy_J if usage.energy_covered_s else None,
            gpu_utilization_percent=usage.busy_percent,
            idle_s=budget.idle_s,
            waiting_s=budget.waiting_s,
            unmeasured_s=budget.unmeasured_s,
            collective_s=collective_s if self.spent else None,
            steps=self.progress.steps,
            idle=rank_causes(self.spent, self.duration_s, sources=self.sources),
            outcome=self.outcome,
            failure=from_known_keys(Failure, failure) if failure else None,
        )
