"""Bar charts that the pages draw in plain HTML, with a name and a figure beside every bar."""

from collections.abc import Callable
from typing import NamedTuple

from itwin_profile.analysis.comparison import Compared
from itwin_profile.analysis.results import Summary, format_cause_time
from itwin_profile.analysis.steady import step_parts
from itwin_profile.common.units import format_duration, format_energy, format_number, format_percent, format_step_time

_MAX_CAUSES = 6


class Bar(NamedTuple):
    """One row. Its shares are of the full width."""

    name: str
    detail: str
    figure: str
    share: float
    idle_share: float = 0.0  # the hatched part


def step_bars(summary: Summary) -> list[Bar]:
    """The training thread's time in a mean step, and the part of it in which the GPU was idle."""
    if (steady := summary.straggler_steady or summary.steady) is None:
        return []
    bars = []
    for part in step_parts(steady, summary.knows_idle_time)[:_MAX_CAUSES]:
        figure = format_step_time(part.seconds)
        if part.idle_s:
            figure += f", GPU idle {format_step_time(part.idle_s)}"
        line = part.longest_line
        detail = f"{line.inside or line.location}  {line.source or ''}".strip()
        bars.append(Bar(line.cause, detail, figure, part.share, part.idle_share))
    return bars


def run_bars(summary: Summary) -> list[Bar]:
    """The GPU's time in the whole run."""
    if not summary.knows_idle_time or not summary.duration_s:
        return []
    idle_s, causes = summary.idle_s or 0.0, summary.idle[:_MAX_CAUSES]
    waiting_s, unmeasured_s = summary.waiting_s or 0.0, summary.unmeasured_s or 0.0

    def bar(name: str, seconds: float, is_idle: bool, detail: str = "", time: str = "") -> Bar:
        share = summary.share_of_run(seconds)
        return Bar(name, detail, f"{time or format_duration(seconds)}, {share:.0%}", share, share if is_idle else 0.0)

    bars = [
        bar("working", summary.work_s, False),
        bar("waiting at idle power", waiting_s, True),
        *(
            bar(f"idle: {cause.cause}", cause.seconds, True, cause.location, format_cause_time(cause))
            for cause in causes
        ),
        bar("idle: other causes", idle_s - sum(cause.seconds for cause in causes), True),
        bar("not measured", unmeasured_s, False),
    ]
    return [bar for bar in bars if bar.share >= 0.01]


def comparison_bars(rows: list[Compared]) -> dict[str, list[Bar]]:
    """A chart for each figure that any job has."""
    unit, summaries = rows[-1].unit or "sample", [row.summary for row in rows]
    measures: dict[str, tuple[list[float | None], Callable[[float | None], str]]] = {
        f"{unit.capitalize()}s per second, steady": (
            [getattr(summary.steady, f"{unit}s_per_s", None) for summary in summaries],
            format_number,
        ),
        f"Energy per {unit}": (
            [getattr(summary.steady or summary, f"energy_per_{unit}_J") for summary in summaries],
            format_energy,
        ),
        "Time": ([summary.duration_s for summary in summaries], format_duration),
        "GPU energy": ([summary.gpu_energy_J for summary in summaries], format_energy),
        "GPU busy": ([(summary.steady or summary).gpu_utilization_percent for summary in summaries], format_percent),
    }
    return {
        title: [
            Bar(row.label, "", as_text(value), (value or 0) / max(filter(None, values)))
            for row, value in zip(rows, values, strict=True)
        ]
        for title, (values, as_text) in measures.items()
        if any(values)
    }
