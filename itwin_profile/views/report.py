"""The report: one HTML file with everything inside it, so that it works offline and in MLflow's sandbox."""

import re
from datetime import datetime, timezone
from importlib import resources
from pathlib import Path
from typing import Any

from itwin_profile import __version__
from itwin_profile.analysis.comparison import Compared
from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.traces import Call
from itwin_profile.common.units import format_duration, format_energy
from itwin_profile.errors import import_extra
from itwin_profile.views import figures, tables

_IDLE_COLORS = ("#dc2626", "#d97706", "#9333ea", "#db2777")
_PLOT_OPTIONS = {"displayModeBar": False, "responsive": True}


def write_report(summary: Summary, calls: list[Call], path: Path) -> Path:
    measured = [call for call in calls if call.duration_s]
    has_heatmap = len(summary.ranks) > 1 and summary.gpu_utilization_percent is not None
    headline, detail = [*re.split(r"[:.] ", summary.verdict, maxsplit=1), ""][:2]
    started = datetime.fromtimestamp(summary.started_at or 0, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    return _write(
        "report.html",
        path,
        title=f"GPU report: {summary.job_id}",
        simulated=summary.simulated,
        summary=summary,
        about=[
            *([started] if summary.started_at else []),
            f"{len(summary.ranks)} of {summary.world_size} ranks" if summary.world_size > 1 else "1 rank",
            *dict.fromkeys(gpu.name for gpu in summary.gpus),
            tables.state(summary),
        ],
        headline=headline.rstrip("."),
        detail=detail[:1].upper() + detail[1:],
        shares=_shares(summary),
        is_healthy=summary.verdict.startswith("GPU busy") and not summary.failed and summary.complete,
        timeline=_plot(figures.timeline(measured)) if measured else None,
        heatmap=_plot(figures.rank_heatmap(measured)) if has_heatmap else None,
    )


def write_comparison(rows: list[Compared], path: Path) -> Path:
    overview, scaling = tables.comparison_tables(rows)
    return _write(
        "comparison.html",
        path,
        title="GPU comparison",
        simulated=any(row.summary.simulated for row in rows),
        overview=overview,
        bars=_plot(figures.comparison_bars(rows)),
        scaling=scaling,
        lines=_plot(figures.scaling_lines(rows)) if scaling.rows else None,
    )


def _shares(summary: Summary) -> list[tuple[str, float, str]]:
    """The run's time in one bar: name, percent and colour of each part."""
    if summary.idle_s is None or summary.simulated or not summary.duration_s:
        return []
    idle_s = min(summary.idle_s, summary.duration_s)
    causes = summary.idle[: len(_IDLE_COLORS)]
    # The causes come from sampled stacks, and may add up to a little more than the sensor's idle time.
    scale = min(idle_s / sum(cause.seconds for cause in causes), 1.0) if causes else 1.0
    waiting_s, unmeasured_s = summary.waiting_s or 0.0, summary.unmeasured_s or 0.0
    parts = [("busy", max(summary.duration_s - idle_s - waiting_s - unmeasured_s, 0.0), figures.BLUE)]
    parts += [("waiting at idle power", waiting_s, "#0891b2"), ("not measured", unmeasured_s, "#e2e8f0")]
    parts += [(cause.cause, scale * cause.seconds, color) for cause, color in zip(causes, _IDLE_COLORS, strict=False)]
    parts.append(("other idle time", summary.duration_s - sum(seconds for _, seconds, _ in parts), "#94a3b8"))
    shares = [(name, 100 * seconds / summary.duration_s, color) for name, seconds, color in parts]
    return [share for share in shares if share[1] >= 0.5]


def _plot(figure: Any) -> str:
    return str(figure.to_html(full_html=False, include_plotlyjs=False, config=_PLOT_OPTIONS))


def _write(template: str, path: Path, **content: Any) -> Path:
    jinja2 = import_extra("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: resources.files(__package__).joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(duration=format_duration, energy=format_energy)
    plotly_js = import_extra("plotly.offline", "report").get_plotlyjs()
    page = environment.get_template(template).render(tables=tables, version=__version__, plotly_js=plotly_js, **content)
    path.write_text(page, encoding="utf-8", errors="replace")
    return path
