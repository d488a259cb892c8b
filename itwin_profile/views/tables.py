"""A summary as rows of plain text, for the terminal and the report alike."""

from collections.abc import Callable
from dataclasses import dataclass

from itwin_profile.analysis.results import Cause, EpochSummary, GPUSummary, Summary
from itwin_profile.common.arithmetic import grouped
from itwin_profile.common.units import (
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
        (f"Node energy ({summary.node_energy_source})", summary.node_energy_J, "J"),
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
    columns = ["Cause", "Line", "Time", "Of the run", "Range"]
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


def request_table(summary: Summary) -> Table:
    shown: dict[str, tuple[str, Callable[[float], str]]] = {
        "memory_MiB": ("Memory of a node", lambda MiB: format_number(MiB / 1024, "GiB")),
        "cores": ("Cores of a node", format_number),
        "gpus": ("GPUs of a node", format_number),
        "time_s": ("Time", format_duration),
    }
    rows = []
    for request in summary.slurm_requests:
        name, as_text = shown[request.resource]
        rows.append([name, as_text(request.asked), as_text(request.used), request.line or "keep it"])
    note = "The lines have a margin. They count only what was measured, so add any other work of the batch script."
    return Table("What to ask Slurm for", ["Resource", "Asked", "Used", "Next time"], rows, note)
