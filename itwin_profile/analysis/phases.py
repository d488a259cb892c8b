"""Time, energy and utilisation per phase and per epoch, across ranks."""

from collections import defaultdict
from dataclasses import dataclass, field

from itwin_profile.analysis.results import EpochSummary, PhaseSummary, ratio
from itwin_profile.analysis.traces import Call
from itwin_profile.common.units import format_duration, mean
from itwin_profile.recording.events import Event
from itwin_profile.recording.profile import MIN_COVERAGE, Usage
from itwin_profile.recording.steps import GPUTimes, StepRecord


@dataclass
class _Tally:
    """One phase or epoch, by rank. Ranks run side by side, so their times do not add up, but their GPUs do."""

    seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    counts: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    usage: dict[tuple[str, int], Usage] = field(default_factory=dict)  # by sensor and rank
    samples: int = 0

    def add(self, call: Call, record: Event) -> None:
        self.seconds[call.rank] += record["seconds"]
        self.counts[call.rank] += record.get("count", 1)
        self.samples += record.get("samples", 0)
        for trace in call.gpus:
            key, usage = (trace.sensor_uuid, call.rank), Usage(*record["usage"].get(str(trace.device["number"]), ()))
            self.usage[key] = self.usage.get(key, Usage()).plus(usage)

    @property
    def duration_s(self) -> float:
        return mean(self.seconds.values())

    def energy(self) -> tuple[float | None, float]:
        """The energy, if enough of the time was measurable, and that share. A shared sensor counts once."""
        best: dict[str, tuple[float, float, float]] = {}
        for (sensor, rank), usage in self.usage.items():
            best[sensor] = max(
                best.get(sensor, (0, 0, 0)), (usage.energy_covered_s, self.seconds[rank], usage.energy_J)
            )
        coverage = min(
            ratio(sum(each[0] for each in best.values()), sum(each[1] for each in best.values())) or 0.0, 1.0
        )
        return sum(each[2] for each in best.values()) if coverage >= MIN_COVERAGE else None, round(coverage, 3)

    def utilization_percent(self) -> float | None:
        seen = {key: usage for key, usage in self.usage.items() if usage.busy_covered_s}
        seen_s = sum(usage.busy_covered_s for usage in seen.values())
        if seen_s < MIN_COVERAGE * sum(self.seconds[rank] for _, rank in seen):
            return None
        return ratio(sum(usage.busy_s for usage in seen.values()), seen_s, 100)


def summarize_phases(calls: list[Call]) -> list[PhaseSummary]:
    """Each phase is followed by those inside it."""
    tallies: dict[tuple[str, ...], _Tally] = defaultdict(_Tally)
    for call in calls:
        for record in call.stream.profile.get("phases", []):
            if record["count"]:
                tallies[tuple(record["path"])].add(call, record)
    gpu_times_s: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by path and rank
    for call in calls:
        for name, seconds in (StepRecord.from_profile(call.stream.profile).gpu_times or GPUTimes()).phases_s.items():
            gpu_times_s[name][call.rank] += seconds
    has_energy = any(trace["covered_s"].any() for call in calls for trace in call.gpus)
    shortest_s = max((call.stream.profile.get("shortest_span_s", 0.0) for call in calls), default=0.0)
    order = {path: position for position, path in enumerate(tallies)}
    summaries = []
    for path in sorted(tallies, key=lambda path: [order.get(path[: depth + 1], -1) for depth in range(len(path))]):
        tally = tallies[path]
        energy_J, coverage = tally.energy()
        count, reason = max(tally.counts.values()), None
        if not has_energy:
            reason = "no GPU energy was measured"
        elif energy_J is None and (mean_s := tally.duration_s / count) < 2 * shortest_s:
            needed = (
                f"it needs {format_duration(shortest_s)}" if mean_s < 0.95 * shortest_s else "too much lies at its ends"
            )
            reason = f"too short for the sensor: {format_duration(mean_s)} on average, and {needed}"
        elif energy_J is None:
            reason = f"the sensor covered only {coverage:.0%} of it"
        utilization = tally.utilization_percent()
        summaries.append(
            PhaseSummary(
                path[-1],
                "/".join(path),
                len(path) - 1,
                count,
                tally.duration_s,
                energy_J,
                utilization,
                coverage,
                reason,
                mean(gpu_times_s[key].values()) if (key := "/".join(path)) in gpu_times_s else None,
            )
        )
    return summaries


def summarize_epochs(calls: list[Call]) -> list[EpochSummary]:
    """A later call's epochs are numbered on from the earlier ones."""
    tallies: dict[int, _Tally] = defaultdict(_Tally)
    next_number: dict[int, int] = defaultdict(int)
    for call in calls:
        first = next_number[call.rank]
        for event in call.stream.events("epoch"):
            tallies[first + event["number"]].add(call, event)
            next_number[call.rank] = first + event["number"] + 1
    summaries = []
    for number, tally in sorted(tallies.items()):
        energy_J, seconds = tally.energy()[0], tally.duration_s
        per_s, per_sample_J = ratio(tally.samples or None, seconds), ratio(energy_J, tally.samples)
        summaries.append(EpochSummary(number, seconds, energy_J, tally.utilization_percent(), per_s, per_sample_J))
    return summaries
