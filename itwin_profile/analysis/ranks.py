"""One rank's calls, taken together."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np

from itwin_profile.analysis.idle import LocationTime, rank_causes
from itwin_profile.analysis.results import Failure, RankSummary, ratio, total
from itwin_profile.analysis.stages import Stages, add_sites
from itwin_profile.analysis.traces import Call, Trace
from itwin_profile.recording.events import OUTSIDE
from itwin_profile.recording.profile import CodeLocation, Sites, from_known_keys


class RankData:
    """One rank's calls, and the figures that summaries and findings share."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self.rank = calls[0].rank
        self.duration_s = sum(call.duration_s for call in calls)
        self.gpus: list[Trace] = [trace for call in calls for trace in call.gpus]

    @cached_property
    def spent(self) -> list[LocationTime]:
        return [each for stages in self.stages for each in stages.whole]

    @cached_property
    def stages(self) -> list[Stages]:
        return [Stages(call) for call in self.calls]

    @cached_property
    def _until_first_step(self) -> list[Stages]:
        """The first call that made a step, last, and those before it. Empty if there is none."""
        stepping = [index for index, stages in enumerate(self.stages) if stages.startup_s is not None]
        return self.stages[: stepping[0] + 1] if stepping else []

    @property
    def startup_s_by_call(self) -> dict[Call, float]:
        """Calls before the first step are start-up throughout."""
        return {
            stages.call: stages.call.duration_s if stages.startup_s is None else stages.startup_s
            for stages in self._until_first_step
        }

    @property
    def startup_s(self) -> float | None:
        return total(list(self.startup_s_by_call.values()))

    @property
    def startup_sites(self) -> Sites:
        if not self._until_first_step:
            return {}
        *earlier, stepping = self._until_first_step
        return reduce(add_sites, (stages.sites for stages in earlier), stepping.startup_sites)

    @cached_property
    def sources(self) -> dict[str, str]:
        return {line: text for call in self.calls for line, text in call.stream.profile.get("sources", {}).items()}

    @cached_property
    def judged(self) -> list[Stages]:
        """The calls that findings are about: those with a steady state, if any has one."""
        return [each for each in self.stages if each.steady] or self.stages

    @property
    def judged_s(self) -> float:
        return sum(each.judged_s for each in self.judged)

    @property
    def judged_waiting_s(self) -> float | None:
        return total([stages.judged_waiting_s for stages in self.judged])

    @cached_property
    def judged_lines(self) -> list[LocationTime]:
        return [line for each in self.judged for line in each.judged.lines]

    def least_idle_s(self, matches: Callable[[CodeLocation], bool]) -> float:
        return sum(each.judged.least_idle_s(matches) for each in self.judged)

    def seconds_where(self, matches: Callable[[CodeLocation], bool]) -> float:
        return sum(each.seconds for each in self.spent if matches(each.site))

    def count(self, what: str) -> int:
        """Of steps, samples or tokens."""
        return sum(call.stream.profile.get(what, 0) for call in self.calls)

    @property
    def has_stopped_early(self) -> bool:
        """Whether its last call was killed, as against ended or still running."""
        return not self.calls[-1].is_complete and not self.calls[-1].stream.is_live

    @property
    def among_peers(self) -> "RankData | None":
        """Only the calls in which it trained together with other ranks."""
        starts = ((call, call.stream.start) for call in self.calls)
        calls = [call for call, start in starts if start.rank.world_size > 1 and start.strategy != OUTSIDE]
        return self if len(calls) == len(self.calls) else RankData(calls) if calls else None

    @property
    def has_failed(self) -> bool:
        """Whether its last call raised, or the command around it failed."""
        stream = self.calls[-1].stream
        return "raised" in (stream.outcome, (stream.last("command") or {}).get("outcome"))

    @property
    def has_not_trained(self) -> bool:
        """Whether it made no step, and has not ended well either."""
        return not self.count("steps") and (self.has_failed or not self.calls[-1].is_complete)

    @cached_property
    def uses_gpu(self) -> bool:
        """Whether it holds memory on a GPU, or one read as busy. Small kernels can round to 0% utilisation."""
        return any(trace.device.get("confirmed") or trace.integral("utilization_percent")[0] for trace in self.gpus)

    @cached_property
    def replaced(self) -> list[Call]:
        """The calls that did not end well, and after which a new process took over."""
        return [
            call
            for call, following in itertools.pairwise(self.calls)
            if call.stream.outcome != "returned"
            and call.host.start + call.duration_s < following.host.start
            and call.stream.start.pid != following.stream.start.pid
        ]

    @property
    def working_s(self) -> float:
        """The time in which its GPU was neither idle nor waiting."""
        summary = self.summary
        return self.duration_s - sum(each or 0.0 for each in (summary.idle_s, summary.waiting_s, summary.unmeasured_s))

    @property
    def idle_power_W(self) -> float | None:
        """That of the rank's GPUs with a context open, or else the lowest that they were seen to draw."""
        levels = [trace.profile.power for trace in max(self.calls, key=lambda call: call.duration_s).gpus]
        return total([each.idle_W or each.lowest_W for each in levels])

    @cached_property
    def summary(self) -> RankSummary:
        busy, seen_s = self._utilization(lambda trace: trace.integral("utilization_percent", trace.logged))
        all_busy, all_seen_s = self._utilization(lambda trace: trace.integral("utilization_percent"))
        gpus_per_call = len(self.gpus) / len(self.calls)
        # A slow source's reading stands for all the time since its last.
        slow_s = sum(
            float(
                np.maximum(trace["covered_s"] - trace["duration_s"], 0)[~np.isnan(trace["utilization_percent"])].sum()
            )
            for trace in self.gpus
            if "longest_pause_s" in trace.device
        )
        measured_s = min((all_seen_s + slow_s) / gpus_per_call, self.duration_s) if all_seen_s else None
        last = self.calls[-1].stream
        return RankSummary(
            rank=self.rank,
            host=self.calls[-1].stream.start.host,
            complete=all(
                call.is_complete or (call in self.replaced and not call.stream.damaged_files) for call in self.calls
            ),
            duration_s=self.duration_s,
            gpu_energy_J=total([trace.added_after("energy_J", 0) for trace in self.gpus]),
            gpu_utilization_percent=ratio(busy, seen_s),
            idle_s=max(1 - all_busy / 100 / all_seen_s, 0) * measured_s if measured_s else None,
            collective_s=self.seconds_where(lambda site: site.activity == "collective") if self.spent else None,
            steps=self.count("steps"),
            idle=rank_causes(self.spent, self.duration_s, sources=self.sources),
            waiting_s=ratio(total([trace.waiting_s for trace in self.gpus]), gpus_per_call),
            unmeasured_s=self.duration_s - measured_s if measured_s else None,
            outcome=last.outcome or (None if last.is_live else "killed"),
            failure=from_known_keys(Failure, event) if (event := last.last("failure")) else None,
        )

    def _utilization(self, integral: Callable[[Trace], tuple[float, float]]) -> tuple[float, float]:
        pairs = [integral(trace) for trace in self.gpus]
        return sum(busy for busy, _ in pairs), sum(seconds for _, seconds in pairs)


def missing_ranks(calls: list[Call]) -> list[int]:
    """The ranks that lack a call which another rank has, and says that they were part of."""
    last = {call.rank: call for call in calls}  # An attempt that was cut off may not have reached every rank.
    calls = [call for call in calls if call is last[call.rank] or call.stream.outcome == "returned"]
    sizes_by_rank: dict[int, list[int]] = {}
    for call in calls:
        sizes_by_rank.setdefault(call.rank, []).append(call.stream.start.rank.world_size)
    histories = {tuple(sizes) for sizes in sizes_by_rank.values()}
    made = Counter(call.rank for call in calls)
    return [
        rank
        for rank in range(max((size for sizes in histories for size in sizes), default=0))
        if made[rank] < max(sum(size > rank for size in sizes) for sizes in histories)
    ]
