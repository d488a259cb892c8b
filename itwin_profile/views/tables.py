"""A summary as rows of plain text, for the terminal and the report alike."""

from dataclasses import dataclass
from datetime import datetime

from itwin_profile.analysis.comparison import Compared, SweepTotal
from itwin_profile.analysis.results import Cause, EpochSummary, GPUSummary, Summary
from itwin_profile.common.arithmetic import grouped, ratio
from itwin_profile.common.units import (
    JOULES_PER_KWH,
    UNKNOWN,
    format_duration,
    format_energy,
    format_number,
    format_percent,
    format_ranks,
    format_step_time,
)
from itwin_profile.recording.samples import FULL_COVERAGE

ESTIMATE_NOTE = (
    "~ marks an estimate, since these stalls are shorter than the sensor's window. "
    "The range is what the readings allow."
)


@dataclass(frozen=True)
class Table:
    """A titled table of plain text."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def state(summary: Summary) -> str:
    if summary.running:
        return "running"
    if summary.ending:
        return summary.ending.state
    return "complete" if summary.complete else "incomplete"


def with_coverage(figure: str, coverage: float | None) -> str:
    """A figure that stands for only a part of its time says so."""
    return (
        f"{figure} (covers {coverage:.0%})" if coverage and coverage < FULL_COVERAGE and figure != UNKNOWN else figure
    )


def job_energy(summary: Summary) -> str:
    return with_coverage(format_energy(summary.gpu_energy_J), summary.gpu_energy_coverage)


def totals(summary: Summary) -> list[tuple[str, str]]:
    """The headline figures. Those that need what the user did not give are left out."""
    methods = ", ".join(sorted({gpu.energy_method for gpu in summary.gpus if gpu.energy_J is not None}))
    figures = [
        ("Duration", format_duration(summary.duration_s)),
        (f"GPU energy ({methods})" if methods else "GPU energy", job_energy(summary)),
        (
            "GPU utilisation",
            with_coverage(format_percent(summary.gpu_utilization_percent), summary.gpu_utilization_coverage),
        ),
    ]
    footprint, steady = summary.footprint, summary.steady
    rates, label = (steady, ", steady") if steady else (summary, "")
    if steady:
        figures.append(("Start-up", format_duration(summary.startup_s)))
        figures.append(("Step time, median", format_step_time(steady.step_time_s)))
        figures.append(("Step time, 95th percentile", format_step_time(steady.step_time_p95_s)))
    optional = [
        ("Steps", summary.steps or None, ""),
        (f"Samples per second{label}", rates.samples_per_s, ""),
        (f"Tokens per second{label}", rates.tokens_per_s, ""),
        ("Padding", summary.padding_percent, "%"),
        ("MFU, steady", steady.mfu_percent if steady else None, "%"),
        ("MFU, estimated from tensor activity", steady.estimated_mfu_percent if steady else None, "%"),
        (f"Energy per step{label}", rates.energy_per_step_J, "J"),
        (f"Energy per sample{label}", rates.energy_per_sample_J, "J"),
        (f"Energy per token{label}", rates.energy_per_token_J, "J"),
        ("Tensor cores active", steady.tensor_activity_percent if steady else None, "%"),
        ("Host memory, peak", summary.peak_host_memory_MiB, "MiB"),
        ("CPU energy", summary.cpu_energy_J, "J"),
        ("GPU rent", summary.gpu_cost, ""),
        ("GPU waiting", summary.waiting_s if (summary.waiting_s or 0) >= 0.01 * summary.duration_s > 0 else None, "s"),
        ("In collectives", summary.collective_s or None, "s"),
        ("Carbon", footprint.carbon_g if footprint else None, "g CO2e"),
        ("Electricity cost", footprint.cost if footprint else None, ""),
    ]
    return figures + [(name, format_number(value, unit)) for name, value, unit in optional if value is not None]


def quality_notes(summary: Summary) -> list[str]:
    notes = [(note, gpu) for gpu in summary.gpus for note in gpu.quality]
    by_gpu = [
        note if len(summary.gpus) == 1 else f"{format_ranks({rank for _, gpu in pairs for rank in gpu.ranks})}: {note}"
        for note, pairs in grouped(notes, lambda pair: pair[0]).items()
    ]
    who = "every rank reported" if summary.world_size > 1 else "one process was measured"
    counted = [f"carbon and cost count {summary.footprint.counted}"] if summary.footprint else []
    if summary.steady and summary.steady.mfu_basis:
        counted.append(f"MFU: {summary.steady.mfu_basis}")
    if summary.step_basis:
        counted.append(f"a step is {summary.step_basis}")
    if summary.steady and summary.steady.cycles:
        counted.append(f"the steady state is {summary.steady.cycles} whole cycle(s) of steps and the work between them")
    counted += summary.count_notes
    return (summary.quality + by_gpu or [f"{who}, with no gaps and no shared sensors"]) + counted


def gpu_table(summary: Summary) -> Table:
    rows = [
        [
            ", ".join(map(str, gpu.ranks)),
            f"{gpu.name} {gpu.uuid[:12]}",
            _gpu_energy(gpu),
            gpu.energy_method,
            format_percent(100 * gpu.coverage),
            format_number(gpu.mean_power_W, "W"),
            with_coverage(format_percent(gpu.utilization_percent), gpu.utilization_coverage),
            format_number(gpu.peak_memory_MiB, "MiB"),
        ]
        for gpu in summary.gpus
    ]
    return Table("GPUs", ["Rank", "GPU", "Energy", "Method", "Coverage", "Power", "Busy", "Memory"], rows)


def _gpu_energy(gpu: GPUSummary) -> str:
    if not gpu.shared:
        return format_energy(gpu.energy_J)
    return "shared" if gpu.energy_J is None else f"{format_energy(gpu.energy_J)} (shared)"


def rank_table(summary: Summary) -> Table:
    rows = [
        [
            str(rank.rank),
            rank.host,
            format_energy(rank.gpu_energy_J),
            format_percent(rank.gpu_utilization_percent),
            format_duration(rank.idle_s),
            format_duration(rank.waiting_s),
            format_duration(rank.collective_s),
            f"{rank.idle[0].cause} ({rank.idle[0].location})" if rank.idle else "",
        ]
        for rank in summary.ranks
    ]
    return Table(
        "Ranks", ["Rank", "Host", "Energy", "Busy", "Idle", "Waiting", "In collectives", "Main idle cause"], rows
    )


def cause_table(summary: Summary) -> Table:
    """Why the GPU was idle; or, where that is unknown, where the time went."""
    knows_idle = summary.knows_idle_time
    causes: list[Cause] = summary.idle if knows_idle else summary.time_spent
    rows = [
        [
            cause.cause,
            cause.location + (f" > {cause.inside}" if cause.inside else ""),
            ("~" if cause.estimated else "") + format_duration(cause.seconds),
            format_percent(100 * summary.share_of_run(cause.seconds)),
            _range(cause),
        ]
        for cause in causes
    ]
    title = "Why the GPU was idle" if knows_idle else "Where the time went"
    columns = ["Cause", "Your line", "Time", "Of the run", "Range"]
    if any(cause.estimated for cause in causes):
        return Table(title, columns, rows, ESTIMATE_NOTE)
    return _without_column(Table(title, columns, rows), "Range")


def _without_column(table: Table, name: str) -> Table:
    index = table.columns.index(name)
    rows = [row[:index] + row[index + 1 :] for row in table.rows]
    return Table(table.title, [column for column in table.columns if column != name], rows, table.note)


def _range(cause: Cause) -> str:
    return f"{format_duration(cause.min_seconds)} to {format_duration(cause.max_seconds)}" if cause.estimated else ""


def phase_table(summary: Summary) -> Table:
    has_gpu_times = any(phase.gpu_time_s is not None for phase in summary.phases)
    rows = [
        [
            "  " * phase.depth + phase.name,
            f"{phase.count:,}",
            format_duration(phase.duration_s),
            with_coverage(format_energy(phase.gpu_energy_J), phase.coverage),
            format_percent(phase.gpu_utilization_percent),
            format_duration(phase.gpu_time_s),
            (phase.reason or "") if summary.gpu_energy_J is not None else "",
        ]
        for phase in summary.phases
    ]
    table = Table("Phases", ["Phase", "Count", "Time", "Energy", "Busy", "On the GPU", "Note"], rows)
    return table if has_gpu_times else _without_column(table, "On the GPU")


def epoch_table(summary: Summary) -> Table:
    rows = [
        [
            str(epoch.epoch),
            format_duration(epoch.duration_s),
            _epoch_energy(epoch),
            format_percent(epoch.gpu_utilization_percent),
            format_number(epoch.samples_per_s),
            format_number(epoch.energy_per_sample_J),
        ]
        for epoch in summary.epochs
    ]
    return Table("Epochs", ["Epoch", "Time", "Energy", "Busy", "Samples/s", "J/sample"], rows)


def _epoch_energy(epoch: EpochSummary) -> str:
    if epoch.gpu_energy_J is None and epoch.max_energy_J is not None:
        return f"{format_energy(epoch.min_energy_J)} to {format_energy(epoch.max_energy_J)}"
    return format_energy(epoch.gpu_energy_J)


def job_table(summaries: list[Summary], total: SweepTotal) -> Table:
    def figures(
        gpu_hours: float, percent: float | None, energy_J: float | None, coverage: float | None = None
    ) -> list[str]:
        kWh = with_coverage(format_number(ratio(energy_J, JOULES_PER_KWH)), coverage)
        return [format_number(gpu_hours), format_percent(percent), kWh]

    rows = [
        [
            summary.job_id,
            datetime.fromtimestamp(summary.started_at).strftime("%Y-%m-%d %H:%M") if summary.started_at else UNKNOWN,
            f"{state(summary)}, SIMULATED" if summary.simulated else state(summary),
            str(len(summary.gpus)),
            format_duration(summary.duration_s),
            *figures(
                summary.gpu_hours, summary.gpu_utilization_percent, summary.gpu_energy_J, summary.gpu_energy_coverage
            ),
        ]
        for summary in summaries
    ]
    rows.append(["Total", "", "", "", "", *figures(*total)])
    note = "The total leaves out simulated jobs." if any(summary.simulated for summary in summaries) else ""
    return Table("Jobs", ["Job", "Started", "State", "GPUs", "Time", "GPU-hours", "Busy", "kWh"], rows, note)


def comparison_tables(rows: list[Compared]) -> list[Table]:
    def changed(text: str, percent: float | None, row: Compared) -> str:
        return text if percent is None or row is rows[0] else f"{text} ({percent:+.1f}%)"

    def label(row: Compared) -> str:
        marks = ["SIMULATED"] if row.summary.simulated else []
        if state(row.summary) != "complete":
            marks.append(state(row.summary))
        return row.label + "".join(f" [{mark}]" for mark in marks)

    unit = rows[-1].unit or "sample"
    figures = [
        [
            label(row),
            str(row.gpus),
            changed(format_duration(row.summary.duration_s), row.duration_change_percent, row),
            changed(job_energy(row.summary), row.energy_change_percent, row),
            format_percent((row.summary.steady or row.summary).gpu_utilization_percent),
            format_number(
                getattr(row.summary.steady, f"{unit}s_per_s", None) or getattr(row.summary, f"{unit}s_per_s")
            ),
            format_number(getattr(row.summary.steady or row.summary, f"energy_per_{unit}_J")),
        ]
        for row in rows
    ]
    scaling = [
        [
            label(row),
            row.summary.strategy or UNKNOWN,
            str(row.gpus),
            f"{row.speedup:.2f}x",
            format_percent(row.efficiency_percent),
            format_energy(row.summary.gpu_energy_J),
        ]
        for row in sorted(rows, key=lambda row: (row.summary.strategy or "", row.gpus))
        if row.speedup is not None
    ]
    return [
        Table(
            "Comparison",
            ["Job", "GPUs", "Time", "Energy", "Busy", f"{unit.capitalize()}s/s", f"J/{unit}"],
            figures,
            "The last three columns are of the steady state." if all(row.summary.steady for row in rows) else "",
        ),
        Table("Scaling", ["Job", "Strategy", "GPUs", "Speed-up", "Efficiency", "Energy"], scaling),
    ]


def comparison_sentences(rows: list[Compared]) -> list[str]:
    """What changed in the steady state, and which findings went away."""
    sentences = []
    for row in rows[1:]:
        parts, speedup = [], row.steady_speedup
        if speedup is not None and row.noise_percent is not None:
            noise = f"{row.noise_percent:.1f}%"
            parts.append(
                f"In the steady state, {row.label} and {rows[0].label} cannot be told apart in speed per {row.unit}: "
                f"the difference, {100 * speedup - 100:+.1f}%, is within the noise of {noise}."
                if row.is_noise(100 * speedup - 100)
                else f"In the steady state, {row.label} is {speedup:.2f} times as fast as {rows[0].label} "
                f"per {row.unit} (the noise is {noise})."
            )
        if row.steady_energy_change_percent is not None:
            parts.append(f"Its energy per {row.unit} changed by {row.steady_energy_change_percent:+.1f}%.")
        if row.why_no_unit:
            parts.append(f"We cannot tell whether {row.label} is faster than {rows[0].label}, since {row.why_no_unit}.")
        if speedup is None and row.unit:
            parts.append(
                f"{row.label} cannot be compared per {row.unit}: both jobs need a steady state that counts them."
            )
        for found in row.mended:
            came = f", and {speedup:.2f} came" if speedup else ""
            forecast = (
                f" Its forecast was {found.expected_speedup:.2f} times the speed{came}."
                if found.expected_speedup
                else ""
            )
            parts.append(f"The finding {found.kind} is gone in {row.label}.{forecast}")
        parts += [f"The finding {found.kind} is still there." for found in row.remaining]
        parts += [f"The finding {found.kind} is new in {row.label}: {found.evidence}" for found in row.new_findings]
        if not parts:
            continue
        if state(row.summary) != "complete":
            parts.append(f"Note that {row.label} did not end well.")
        sentences.append(" ".join(parts))
    return sentences
