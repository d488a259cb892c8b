"""The report: one HTML file with everything inside it, so that it works offline and in MLflow's sandbox."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from itwin_profile.analysis.comparison import Compared
from itwin_profile.analysis.results import Summary
from itwin_profile.timeline.calls import Call
from itwin_profile.views import answer, bars, comparison, figures, pages

_PLOT_OPTIONS = {"displayModeBar": False, "responsive": True}


def write_report(summary: Summary, calls: list[Call], path: Path) -> Path:
    measured = [call for call in calls if call.duration_s]
    has_heatmap = len(summary.ranks) > 1 and summary.gpu_utilization_percent is not None
    started = datetime.fromtimestamp(summary.started_at or 0, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    return write_page(
        "report.html",
        path,
        title=f"GPU report: {summary.job_id}",
        summary=summary,
        about=[
            summary.job_id,
            *([started] if summary.started_at else []),
            f"{len(summary.ranks)} of {summary.world_size} ranks" if summary.world_size > 1 else "1 rank",
            *dict.fromkeys(gpu.name for gpu in summary.gpus),
        ],
        step_bars=bars.step_bars(summary),
        run_bars=bars.run_bars(summary),
        timeline=_plot(figures.timeline(measured)) if measured else None,
        heatmap=_plot(figures.rank_heatmap(measured)) if has_heatmap else None,
    )


def write_comparison(rows: list[Compared], path: Path, failures: Sequence[str] = ()) -> Path:
    overview, scaling = comparison.tables(rows)
    return write_page(
        "comparison.html",
        path,
        title="GPU comparison",
        headline=comparison.headline(rows),
        is_slower=any(row.speed_verdict == "slower" for row in rows),
        failures=failures,
        banners=comparison.banners(rows),
        warnings=[answer.Banner(False, "Warning:", f"{warning}.") for row in rows for warning in row.warnings],
        sentences=comparison.sentences(rows),
        charts=bars.comparison_bars(rows),
        overview=overview,
        scaling=scaling,
        lines=_plot(figures.scaling_lines(rows)) if scaling.rows else None,
    )


def _plot(figure: Any) -> str:
    return str(figure.to_html(full_html=False, include_plotlyjs=False, config=_PLOT_OPTIONS))


def write_page(template: str, path: Path, **content: Any) -> Path:
    page = pages.templates().get_template(template).render(plotly_js=pages.plotly_js(), **content)
    path.write_text(page, encoding="utf-8", errors="replace")
    return path
