"""A comparison in words and rows, for the terminal, the page and Markdown alike. A loss is as plain as a gain."""

from itwin_profile.analysis.comparison import Compared
from itwin_profile.common.units import UNKNOWN, format_duration, format_energy, format_number, format_percent
from itwin_profile.views import answer
from itwin_profile.views.tables import Table, job_energy


def headline(rows: list[Compared]) -> str:
    """Of the job that fared worst."""
    first, known = rows[0], [row for row in rows[1:] if row.steady_speedup]
    if not known:
        return f"we cannot tell how the speed compares with that of {first.label}" if rows[1:] else first.label
    worst = min(known, key=lambda row: row.steady_speedup or 0)
    if worst.speed_verdict == "same":
        return f"{worst.label} is as fast as {first.label}"
    return _speed(worst, first)


def banners(rows: list[Compared]) -> list[answer.Banner]:
    return [each._replace(title=f"{row.label}: {each.title}") for row in rows for each in answer.banners(row.summary)]


def _speed(row: Compared, first: Compared) -> str:
    speedup = row.steady_speedup or 1.0
    if speedup > 1:
        return f"{row.label} is {speedup:.2f} times as fast as {first.label} per {row.unit}"
    return f"{row.label} is slower than {first.label}: it takes {100 / speedup - 100:.1f}% longer per {row.unit}"


def tables(rows: list[Compared]) -> list[Table]:
    def changed(text: str, percent: float | None, row: Compared) -> str:
        return text if percent is None or row is rows[0] else f"{text} ({percent:+.1f}%)"

    def label(row: Compared) -> str:
        marks = ["SIMULATED"] if row.summary.simulated else []
        if row.summary.state != "complete":
            marks.append(row.summary.state)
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


def sentences(rows: list[Compared]) -> list[str]:
    """What changed in the steady state, and which findings went away."""
    told = []
    for row in rows[1:]:
        parts, speedup = [], row.steady_speedup
        if speedup is not None and row.noise_percent is not None:
            noise = f"{row.noise_percent:.1f}%"
            parts.append(
                f"In the steady state, {row.label} and {rows[0].label} cannot be told apart in speed per {row.unit}: "
                f"the difference, {100 * speedup - 100:+.1f}%, is within the noise of {noise}."
                if row.speed_verdict == "same"
                else f"In the steady state, {_speed(row, rows[0])} (the noise is {noise})."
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
        if row.summary.state != "complete":
            parts.append(f"Note that {row.label} did not end well.")
        told.append(" ".join(parts))
    return told
