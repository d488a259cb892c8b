"""One call in stages: its start-up, perhaps a warm-up, its steady state, and whatever follows the last step."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from itwin_profile.common.arithmetic import ratio
from itwin_profile.recording.lines import START_UP, CodeLocation, Sites, add_sites
from itwin_profile.recording.steps import FIRST_STEPS, GPUTimes, LongStep, StepMark, StepRecord, quantile_s
from itwin_profile.recording.tallies import STEADY
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.gpus import Span
from itwin_profile.timeline.rhythm import Stretch, cycle_ends, warm_up_end

_MIN_STEADY_STEPS = 2
_SLOW_STEP = 2.0  # times the usual one
_PAUSE_SLACK_S = 1.0  # The sampler and the trainer do not stop and go on at the very same instant.

_MIN_WORKING_PERCENT = 5
_MAX_RECURRING_SHARE = 0.1  # of a line's time, which may be later if it is to count as start-up


class Stages:
    """A call with too few steps has no steady state, and its start-up is what it does only before its GPU works."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.record = StepRecord.from_profile(call.stream.profile)
        self.first_steps = call.first_steps

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The steady state: whole cycles where the job has any, and else from mark to mark.

        A stretch in which the whole job was suspended is no part of it.
        """
        marks = [step.end for step in self.cycle_ends] or self._marks[self._warm_up_end :]
        stretches = [stretch for stretch in pairwise(marks) if not self._holds_pause(stretch)]
        steps = sum(end.steps - start.steps for start, end in stretches)
        return stretches if steps >= _MIN_STEADY_STEPS else []

    @cached_property
    def cycle_ends(self) -> list[LongStep]:
        if not self._marks or self._pauses:
            return []
        events = self.call.stream.events("long_step")
        steps = [LongStep(StepMark(*event["end"]), event["seconds"]) for event in events]
        first = self._marks[self._warm_up_end]
        return cycle_ends([step for step in steps if step.end.at > first.at], first, self._marks[-1])

    @property
    def pace(self) -> list[Stretch]:
        """All that follows the first steps, from mark to mark."""
        marks = map(self._with_known_counts, self._marks)
        return [stretch for stretch in pairwise(marks) if not self._holds_pause(stretch)]

    @property
    def warm_up(self) -> Stretch | None:
        """The slow steps before the steady state."""
        return (self._marks[0], self._marks[self._warm_up_end]) if self._warm_up_end else None

    @property
    def steady_gpu_times(self) -> GPUTimes | None:
        """CUDA events time the loading of all but the first steps. A warm-up's says nothing of the later."""
        times = self.record.gpu_times
        if times is None or self.steady is None:
            return times
        if self.warm_up:
            return None
        share = ratio(self.steady.at, self._marks[-1].at - self._marks[0].at) if self.cycle_ends else None
        return (
            replace(times, loading_s=share * times.loading_s, fetching_s=share * times.fetching_s) if share else times
        )

    @cached_property
    def steady(self) -> StepMark | None:
        """The steady state's length, and what was done in it."""
        if not self.stretches:
            return None
        gains = ([after - before for before, after in zip(*stretch, strict=True)] for stretch in self.stretches)
        return self._with_known_counts(StepMark._make(map(sum, zip(*gains, strict=True))))

    @cached_property
    def steady_spans(self) -> list[Span]:
        spans: list[Span] = []
        for start, end in self.stretches:
            if spans and spans[-1].end_s == start.at:
                spans[-1] = spans[-1]._replace(end_s=end.at)
            else:
                spans.append(Span(self.call, start.at, end.at))
        return spans

    @property
    def startup_s(self) -> float | None:
        """Until the first step has ended, or the next ones too if they are slow. None with no step."""
        if not self.first_steps:
            return None
        return max(self.first_steps[-1 if self._has_slow_first_steps else 0].at, 0.0)

    @property
    def judged_spans(self) -> list[Span]:
        """What findings are about: the steady state, or else all but the start-up."""
        startup_s = sum(totals.seconds for totals in self.startup_sites.values())
        return self.steady_spans or [Span(self.call, min(startup_s, self.call.duration_s), self.call.duration_s)]

    @property
    def tail_start_s(self) -> float:
        """The end of the last step. With no steady state there is no tail."""
        return self._marks[-1].at if self.steady else self.call.duration_s

    @cached_property
    def sites(self) -> Sites:
        return self.call.tallies.lines()

    @cached_property
    def startup_sites(self) -> Sites:
        if (end_s := self._lines_startup_s) is None:
            return {
                site: totals for site, totals in self.sites.items() if site.cause == START_UP or site in self._set_up
            }
        return self.call.tallies.lines(end_s=end_s)

    @cached_property
    def sites_after_startup(self) -> Sites:
        if (end_s := self._lines_startup_s) is None:
            return {site: totals for site, totals in self.sites.items() if site not in self.startup_sites}
        return self.call.tallies.lines(start_s=end_s)

    @cached_property
    def steady_sites(self) -> Sites:
        *earlier, last = self.steady_spans
        if last.end_s == self.tail_start_s:
            last = last._replace(end_s=self._lines_tail_start_s)
        return add_sites(*(self.call.tallies.lines(span.start_s, span.end_s) for span in (*earlier, last)))

    @cached_property
    def tail_sites(self) -> Sites:
        return self.call.tallies.lines(start_s=self._lines_tail_start_s) if self.steady else {}

    @cached_property
    def _set_up(self) -> set[CodeLocation]:
        """With no steady state: the lines that ran before the GPU began to work, and hardly since."""
        if self.steady or not self.call.gpus:
            return set()
        trace = self.call.gpus[0]
        percents = np.nan_to_num(trace["utilization_percent"])
        later_means = np.cumsum(percents[::-1])[::-1] / np.arange(len(percents), 0, -1)
        is_working = percents >= np.maximum(later_means / 2, _MIN_WORKING_PERCENT)
        if not is_working.any():
            return set()
        later = self.call.tallies.lines(start_s=float(trace["elapsed_s"][is_working][0]))
        earlier = self.call.tallies.lines(end_s=float((trace["elapsed_s"] - trace["duration_s"])[is_working][0]))
        return {
            site
            for site in earlier
            if site not in later or later[site].seconds <= _MAX_RECURRING_SHARE * self.sites[site].seconds
        }

    @cached_property
    def _warm_up_end(self) -> int:
        return 0 if self._pauses else warm_up_end(self._marks)

    @property
    def _lines_startup_s(self) -> float | None:
        """None where the start-up is hardly longer than a step, so that its lines are mostly those of a step."""
        is_distinct = self.steady and (self.startup_s or 0) >= _SLOW_STEP * self._usual_step_s
        return self.startup_s if is_distinct else None

    @property
    def _lines_tail_start_s(self) -> float:
        """The lines are tallied at the host's last step, and the GPU's may be earlier or later."""
        return max(self.tail_start_s, self.call.progress.at)

    @cached_property
    def _marks(self) -> list[StepMark]:
        """The last of the first steps, and then one step of each tally."""
        if len(self.first_steps) < FIRST_STEPS:
            return []
        marks = [self.first_steps[-1]]
        times_s, totals = self.call.tallies.running((STEADY,))
        for at, (steps, samples, tokens, flops, _) in zip(times_s.tolist(), totals.tolist(), strict=True):
            mark = StepMark(at, round(steps), round(samples), round(tokens), flops)
            # CUDA events may show that the GPU was not as far as an earlier tally said.
            while len(marks) > 1 and not _follows(mark, marks[-1]):
                marks.pop()
            if _follows(mark, marks[-1]):
                marks.append(mark)
        return marks

    def _with_known_counts(self, mark: StepMark) -> StepMark:
        """The call's progress has no samples or tokens if any step's were unknown."""
        return mark._replace(
            samples=mark.samples * bool(self._progress.samples), tokens=mark.tokens * bool(self._progress.tokens)
        )

    @cached_property
    def _progress(self) -> StepMark:
        return self.call.progress

    def _holds_pause(self, stretch: Stretch) -> bool:
        """Where only the sampler was held up, the steps went on, and have left marks inside its pause."""
        start, end = stretch
        return any(start.at <= first_s and last_s <= end.at for first_s, last_s in self._pauses)

    @cached_property
    def _pauses(self) -> list[tuple[float, float]]:
        return [
            (event["start_s"] + _PAUSE_SLACK_S, event["start_s"] + event["seconds"] - _PAUSE_SLACK_S)
            for event in self.call.stream.events("pause")
        ]

    @cached_property
    def _usual_step_s(self) -> float:
        mean_s = self.steady.at / self.steady.steps if self.steady else 0.0
        return max(quantile_s(self.record.step_bins, 0.5) or 0.0, mean_s)

    @property
    def _has_slow_first_steps(self) -> bool:
        if not self.steady:
            return False
        taken_s = self.first_steps[-1].at - self.first_steps[0].at
        return taken_s > _SLOW_STEP * (FIRST_STEPS - 1) * self._usual_step_s


def startup_spans(rank: list[Stages]) -> list[Span]:
    """Of one rank's calls in turn. Those before its first step are start-up throughout. Empty with no step."""
    spans: list[Span] = []
    for stages in rank:
        if stages.startup_s is not None:
            return [*spans, Span(stages.call, 0.0, stages.startup_s)]
        spans.append(Span.of_call(stages.call))
    return []


def _follows(mark: StepMark, earlier: StepMark) -> bool:
    return mark.steps > earlier.steps and mark.at > earlier.at
