"""Jobs side by side, and the gates that make a comparison a CI check."""

from dataclasses import dataclass
from typing import NamedTuple

from itwin_profile.analysis.gpus import summarize_gpus
from itwin_profile.analysis.results import Summary, ratio, total, weighted_mean
from itwin_profile.analysis.traces import Call

_MIN_COVERAGE = 0.95


@dataclass(frozen=True)
class Compared:
    """A job against the first, and against the smallest job of its strategy where sizes differ."""

    label: str
    summary: Summary
    gpus: int
    duration_change_percent: float | None
    energy_change_percent: float | None
    speedup: float | None
    efficiency_percent: float | None


class SweepTotal(NamedTuple):
    """The figures of several jobs together."""

    gpu_hours: float
    gpu_utilization_percent: float | None
    gpu_energy_J: float | None


def sweep_total(calls: list[Call]) -> SweepTotal:
    """Jobs that ran on one GPU at the same time count it once. Simulated ones stay out."""
    gpus = summarize_gpus(
        [call for call in calls if not any(each["simulated"] for each in call.stream.events("backend"))]
    )
    percent = weighted_mean([(gpu.utilization_percent, gpu.duration_s) for gpu in gpus])
    return SweepTotal(sum(gpu.duration_s for gpu in gpus) / 3600, percent, total([gpu.energy_J for gpu in gpus]))


def compare(jobs: list[tuple[str, Summary]]) -> list[Compared]:
    first, has_sizes = jobs[0][1], len({_size(summary) for _, summary in jobs}) > 1
    rows = []
    for label, summary in jobs:
        # A job on one GPU has no strategy to speak of, and serves all.
        family = [other for _, other in jobs if other.strategy == summary.strategy or _size(other) == 1]
        smallest = min(family, key=_size)
        speedup = _speedup(summary, smallest) if has_sizes else None
        rows.append(
            Compared(
                label,
                summary,
                _size(summary),
                _change_percent(summary.duration_s, first.duration_s),
                _change_percent(summary.gpu_energy_J, first.gpu_energy_J),
                speedup,
                ratio(speedup, _size(summary), 100 * _size(smallest)),
            )
        )
    return rows


def failed_gates(rows: list[Compared], max_energy_increase: float | None, min_utilization: float | None) -> list[str]:
    """Why the jobs after the first do not pass. A figure that is missing or partial never passes."""
    baseline, failures = rows[0], []
    for row in rows[1:] or rows:
        if max_energy_increase is not None:
            doubts = [f"{each.label}: {doubt}" for each in (baseline, row) if (doubt := _doubt(each.summary, "energy"))]
            if row.summary.simulated != baseline.summary.simulated:
                doubts.append("simulated readings cannot be compared with measured ones")
            if doubts or row.energy_change_percent is None:
                failures.append(f"cannot judge the energy of {row.label} ({'; '.join(doubts) or 'no baseline'})")
            elif row.energy_change_percent > max_energy_increase:
                failures.append(
                    f"{row.label} used {row.energy_change_percent:.1f}% more energy than {baseline.label}; "
                    f"the limit is {max_energy_increase:g}%"
                )
        if min_utilization is not None:
            percent = row.summary.gpu_utilization_percent
            if (doubt := _doubt(row.summary, "utilisation")) or percent is None:
                failures.append(f"cannot judge the utilisation of {row.label} ({doubt})")
            elif percent < min_utilization:
                failures.append(f"{row.label} had a utilisation of {percent:.1f}%; the minimum is {min_utilization:g}%")
    return failures


def _doubt(summary: Summary, figure: str) -> str | None:
    if not summary.complete or summary.failed:
        return "the job failed" if summary.failed else "its recording is incomplete"
    if set(range(summary.world_size)) - {rank for gpu in summary.gpus for rank in gpu.ranks}:
        return "a rank measured no GPU"
    if figure == "energy":
        coverages = [gpu.coverage for gpu in summary.gpus if gpu.energy_J is not None or not gpu.shared]
    else:
        coverages = [gpu.utilization_coverage for gpu in summary.gpus]
    lowest = min(coverages, default=0.0)
    return f"{figure} was measured for only {lowest:.0%} of the time" if lowest < _MIN_COVERAGE else None


def _size(summary: Summary) -> int:
    return len(summary.gpus) or summary.world_size


def _speedup(summary: Summary, reference: Summary) -> float | None:
    """By throughput where both count samples, which holds even if they did different amounts of work."""
    if summary.samples_per_s and reference.samples_per_s:
        return summary.samples_per_s / reference.samples_per_s
    return ratio(reference.duration_s, summary.duration_s)


def _change_percent(value: float | None, baseline: float | None) -> float | None:
    share = ratio(value, baseline)
    return None if share is None else 100 * (share - 1)
