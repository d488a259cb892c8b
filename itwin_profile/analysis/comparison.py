"""Jobs side by side, and the gates that make a comparison a CI check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from itwin_profile.analysis.results import Finding, Summary
from itwin_profile.analysis.thresholds import BUSY_ENOUGH_PERCENT
from itwin_profile.common.arithmetic import ratio, times

UNITS = ("token", "sample", "step")
_MIN_COVERAGE = 0.95
_SAME_WORK = 0.01
_MIN_JUDGED_S = 4.0  # A shorter job that is not busy may lack a finding only because it is short.
_STANDARD_ERRORS = 2.5  # Chance exceeds it about once in eighty comparisons.
_MIN_NOISE_PERCENT = 1.0
_SAME_ALLOCATION = 1.02
_OTHER_BATCH_ALLOCATION = 1.3  # A step that allocates this much more may have a larger batch.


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
    # In the steady state, for each step, sample or token:
    unit: str | None = None
    steady_speedup: float | None = None
    steady_energy_change_percent: float | None = None
    noise_percent: float | None = None  # A smaller change may be chance.
    mended: Sequence[Finding] = ()  # the first job's findings that this one no longer has
    remaining: Sequence[Finding] = ()  # and those that it still has
    warnings: Sequence[str] = ()
    new_findings: Sequence[Finding] = ()  # those that the first job does not have
    why_no_unit: str | None = None
    work_differences: Sequence[str] = ()  # those of the warnings that matter only to a comparison of totals

    @property
    def speed_verdict(self) -> str | None:
        """faster, slower or same; None where we cannot tell."""
        if self.steady_speedup is None:
            return None
        return (
            "same"
            if self.is_noise(100 * self.steady_speedup - 100)
            else "faster"
            if self.steady_speedup > 1
            else "slower"
        )

    def is_noise(self, change_percent: float) -> bool:
        """It gives the same answer whichever job comes first."""
        return 100 * abs(math.log(max(1 + change_percent / 100, 1e-9))) <= (self.noise_percent or 0.0)


def compare(jobs: list[tuple[str, Summary]], per: str | None = None) -> list[Compared]:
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
                times(speedup, 100 * _size(smallest) / _size(summary)) if _size(summary) else None,
            )
        )
    return [rows[0], *(_against(row, rows[0], per) for row in rows[1:])]


def _against(row: Compared, baseline: Compared, per: str | None) -> Compared:
    ours, theirs = row.summary.steady, baseline.summary.steady
    kinds = {finding.kind for finding in row.summary.findings}
    is_clear = (ours or row.summary).duration_s >= _MIN_JUDGED_S or (
        ours and (ours.gpu_utilization_percent or 0) >= BUSY_ENOUGH_PERCENT
    )
    mended = [finding for finding in baseline.summary.findings if finding.kind not in kinds]
    work_differences = _work_differences(row, baseline)
    warnings = [*work_differences]
    if mended and not (row.summary.knows_idle_time and is_clear):
        mended = []
        warnings.append(
            f"too little of {row.label} was measured to tell whether the findings of {baseline.label} are gone: "
            f"that takes a GPU's utilisation over {_MIN_JUDGED_S:g} s of steady state"
        )
    remaining = [finding for finding in baseline.summary.findings if finding.kind in kinds]
    row = replace(row, mended=mended, remaining=remaining, warnings=warnings, work_differences=work_differences)
    old_kinds = {finding.kind for finding in baseline.summary.findings}
    row = replace(row, new_findings=[finding for finding in row.summary.findings if finding.kind not in old_kinds])
    unit, why_no_unit = (per, None) if per else _common_unit(row.summary, baseline.summary)
    rates = [getattr(job, f"{unit}s_per_s", None) for job in (ours, theirs)]
    if ours is None or theirs is None or not all(rates):
        return replace(row, unit=per, why_no_unit=why_no_unit)
    energies_J = [getattr(job, f"energy_per_{unit}_J") for job in (ours, theirs)]
    noise_percent = max(_STANDARD_ERRORS * math.hypot(ours.noise_percent, theirs.noise_percent), _MIN_NOISE_PERCENT)
    return replace(
        row,
        unit=unit,
        steady_speedup=ratio(*rates),
        steady_energy_change_percent=_change_percent(*energies_J),
        noise_percent=noise_percent,
    )


def _common_unit(ours: Summary, theirs: Summary) -> tuple[str | None, str | None]:
    """The finest unit that is the same work in both jobs, or else why there is none."""
    if ours.steady is None or theirs.steady is None:
        return None, None
    if ours.steady.tokens_per_s and theirs.steady.tokens_per_s:
        lengths = [ratio(job.tokens, job.samples) for job in (ours, theirs)]
        has_same_lengths = None in lengths or abs((ratio(*lengths) or 0) - 1) <= _SAME_WORK
        if has_same_lengths or not (ours.tokens_include_padding or theirs.tokens_include_padding):
            return "token", None
        return None, "their samples differ in length, and no mask tells padding from text: give --per sample or token"
    if ours.steady.samples_per_s and theirs.steady.samples_per_s:
        return "sample", None
    growth = ratio(ours.steady.step_allocation_MiB, theirs.steady.step_allocation_MiB)
    spread = max(growth, 1 / growth) if growth else None
    has_same_count = abs(ours.steps / theirs.steps - 1) <= _SAME_WORK
    if (spread or math.inf) <= _SAME_ALLOCATION or (has_same_count and (spread or 1) <= _OTHER_BATCH_ALLOCATION):
        return "step", None
    return None, "their steps may differ in size: count the samples with step(samples=...), or give --per step"


def _work_differences(row: Compared, baseline: Compared) -> list[str]:
    for name in ("tokens", "samples", "steps"):
        ours, theirs = getattr(row.summary, name), getattr(baseline.summary, name)
        if ours and theirs:
            counts = f"{row.label} did {ours:,} {name}, and {baseline.label} {theirs:,}"
            warning = f"the jobs did different work: {counts}, so compare them with --per {name[:-1]} and not in total"
            if name == "steps":
                warning = f"the jobs may have done different work: {counts}, of a size that is not known"
            return [warning] if abs(ours / theirs - 1) > _SAME_WORK else []
    return []


def _steady_failures(row: Compared, baseline: Compared, limit_percent: float, of_energy: bool) -> list[str]:
    """A change beyond the limit never passes. If it may be chance, the failure says so."""
    figure, unit = "energy" if of_energy else "speed", row.unit or "step"
    change = row.steady_energy_change_percent if of_energy else row.steady_speedup and 100 / row.steady_speedup - 100
    doubts = [f"{job.label}: {doubt}" for job in (baseline, row) if (doubt := _doubt(job.summary, figure))]
    if of_energy and row.summary.simulated != baseline.summary.simulated:
        doubts.append("simulated readings cannot be compared with measured ones")
    if doubts or change is None:
        reason = "; ".join(doubts) or row.why_no_unit or f"both jobs need a steady state with a count of {unit}s"
        return [f"cannot judge the {figure} of {row.label} ({reason})"]
    if change <= limit_percent:
        return []
    if change > 0 and row.is_noise(change):
        if change <= _MIN_NOISE_PERCENT:
            return []
        noise = f"the change of {change:+.1f}% is within the noise of {row.noise_percent:.1f}%; measure for longer"
        return [f"cannot judge the {figure} of {row.label} ({noise})"]
    what = f"used {change:.1f}% more energy" if of_energy else f"took {change:.1f}% longer"
    return [f"{row.label} {what} per {unit} than {baseline.label}; the limit is {limit_percent:g}%"]


def failed_gates(
    rows: list[Compared],
    max_energy_increase: float | None,
    min_utilization: float | None,
    max_slowdown: float | None = None,
    per: str | None = None,
) -> list[str]:
    """Why the jobs after the first do not pass. A figure that is missing or partial never passes."""
    baseline, failures = rows[0], []
    for row in rows[1:] or rows:
        if max_slowdown is not None:
            failures += _steady_failures(row, baseline, max_slowdown, of_energy=False)
        if max_energy_increase is not None and (per or row.work_differences):  # Unequal totals say nothing.
            failures += _steady_failures(row, baseline, max_energy_increase, of_energy=True)
        elif max_energy_increase is not None:
            doubts = [f"{job.label}: {doubt}" for job in (baseline, row) if (doubt := _doubt(job.summary, "energy"))]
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
            percent = ((per and row.summary.steady) or row.summary).gpu_utilization_percent
            if (doubt := _doubt(row.summary, "utilisation")) or percent is None:
                failures.append(f"cannot judge the utilisation of {row.label} ({doubt})")
            elif percent < min_utilization:
                failures.append(f"{row.label} had a utilisation of {percent:.1f}%; the minimum is {min_utilization:g}%")
    return failures


def _doubt(summary: Summary, figure: str) -> str | None:
    if not summary.complete or summary.failed:
        return "the job failed" if summary.failed else "its recording is incomplete"
    if figure == "speed":
        return None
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
    """By the steady throughput. Steps and durations cannot tell, since a larger job may do more in each."""
    for name in ("tokens_per_s", "samples_per_s"):
        if speedup := ratio(getattr(summary.steady, name, None), getattr(reference.steady, name, None)):
            return speedup
    return None


def _change_percent(value: float | None, baseline: float | None) -> float | None:
    share = ratio(value, baseline)
    return None if share is None else 100 * (share - 1)
