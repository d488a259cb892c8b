"""Plotly figures, for the report and the dashboard."""

import html
from typing import Any

import numpy as np

from itwin_profile.analysis.charts import Charts
from itwin_profile.analysis.comparison import Compared
from itwin_profile.common.arithmetic import grouped
from itwin_profile.errors import import_extra
from itwin_profile.timeline.calls import Call

go = import_extra("plotly.graph_objects", "report")
make_subplots = import_extra("plotly.subplots", "report").make_subplots

# These show on white and on black. Lines also differ in their dashes, for a reader who cannot tell colours apart.
BLUE = "#3b82f6"
ORANGE = "#d97706"
_PALETTE = (BLUE, ORANGE, "#10a37f", "#a855f7", "#ef4444")
_DASHES = ("solid", "dash", "dot", "dashdot")
_GRID = "rgba(128,140,160,0.25)"
_TRANSPARENT = "rgba(0,0,0,0)"
_CURVE_PX = 140
_STRIP_PX = 32
_GAP_PX = 24
_MARGINS_PX = 70
_MAX_LABEL_LENGTH = 40  # which fits a phone


def label(text: str) -> str:
    """Plotly reads tags and links in its labels."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def short_label(text: str) -> str:
    half = _MAX_LABEL_LENGTH // 2
    return label(text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}")


def line_style(position: int) -> dict[str, Any]:
    return {"color": _PALETTE[position % len(_PALETTE)], "dash": _DASHES[position % len(_DASHES)], "width": 1.8}


def styled(figure: Any, height: int) -> Any:
    """The page's style sheet colours the text, so that it follows the reader's theme."""
    axis = {"gridcolor": _GRID, "zerolinecolor": _GRID, "automargin": True}
    return figure.update_layout(
        template={"layout": {"xaxis": axis, "yaxis": {**axis, "fixedrange": True}}},
        paper_bgcolor=_TRANSPARENT,
        plot_bgcolor=_TRANSPARENT,
        height=height,
        margin={"l": 10, "r": 10, "t": 24, "b": 10},
        font={"family": "system-ui, sans-serif", "size": 13},
        legend={"orientation": "h", "y": 1.0, "yanchor": "bottom", "x": 0},
    )


def _title_at(text: str, y: float, yref: str) -> dict[str, Any]:
    place = {"x": 0, "xref": "paper", "xanchor": "left", "y": y, "yref": yref, "yanchor": "bottom"}
    return {"text": text, "showarrow": False, "borderpad": 0, **place}


def timeline(calls: list[Call]) -> Any:
    """The job's curves, above a strip for its start-up, its waiting and each phase."""
    line = Charts(calls)
    (edges, strips), curves = line.strips(), [*line.curves(), *line.pace_curves()]
    strip_axis = f"y{len(curves) + 1}"
    strips_px = _STRIP_PX * len(strips)
    height_px = strips_px + len(curves) * (_CURVE_PX + _GAP_PX) - _GAP_PX
    traces, titles = [], []
    layout: dict[str, Any] = {}
    for row, (curve, color) in enumerate(zip(curves, _PALETTE, strict=False), 1):
        top = 1 - (row - 1) * (_CURVE_PX + _GAP_PX) / height_px
        mode = "lines+markers" if len(curve.times) < 20 else "lines"
        style = {"mode": mode, "line": {"color": color, "width": 1.8}, "yaxis": f"y{row}"}
        style["hovertemplate"] = f"{label(curve.title)}: %{{y:,.4~r}}<br>{line.unit}: %{{x:,.4~r}}<extra></extra>"
        traces.append(go.Scatter(x=curve.times, y=curve.values, name=curve.title, **style))
        domain = [max(top - _CURVE_PX / height_px, 0), top]
        layout[f"yaxis{row}"] = {"domain": domain, "rangemode": "tozero", "anchor": "x"}
        titles.append(_title_at(f"<b>{curve.title}</b>", top, "paper"))
    if line.has_gpus:
        layout["yaxis1"]["range"] = [0, 105]
    for row, (name, shares) in enumerate(strips.items()):
        scale = [[0, "rgba(128,140,160,0.1)"], [1, "rgba(16,163,127,1)"]]
        strip = go.Heatmap(x=edges, y=[-row - 0.95, -row - 0.65], z=[shares.round(2)], zmin=0, zmax=1, colorscale=scale)
        hover = "%{z:.0%} of the time<extra></extra>"
        traces.append(strip.update(name=label(name), yaxis=strip_axis, showscale=False, hovertemplate=hover))
        titles.append(_title_at(short_label(name), -row - 0.65, strip_axis))
    if strips:
        place = {"domain": [0, strips_px / height_px], "range": [-len(strips), 0], "anchor": "x"}
        layout[f"yaxis{len(curves) + 1}"] = {**place, "visible": False, "fixedrange": True}
    layout["xaxis"] = {
        "title": {"text": line.unit},
        "anchor": strip_axis if strips else f"y{len(curves)}",
        "showgrid": False,
    }
    return styled(go.Figure(traces, {**layout, "annotations": titles, "showlegend": False}), height_px + _MARGINS_PX)


def rank_heatmap(calls: list[Call]) -> Any:
    """Each rank's GPU over time. An odd one out shows as a stripe."""
    edges, ranks, panels = (line := Charts(calls)).ranks()
    panel_px = min(80 + 14 * len(ranks), 400)
    figure = make_subplots(len(panels), shared_xaxes=True, vertical_spacing=_GAP_PX / panel_px / len(panels))
    for row, (title, percents) in enumerate(panels.items(), 1):
        shown = {"coloraxis": "coloraxis", "hovertemplate": "rank %{y}: %{z}%<extra></extra>"}
        figure.add_trace(go.Heatmap(x=edges, y=ranks, z=np.round(percents).astype("float32"), **shown), row, 1)
        figure.add_annotation(_title_at(f"<b>{title}</b>", figure.get_subplot(row, 1).yaxis.domain[1], "paper"))
    steps = 1 if len(ranks) <= 16 else None
    figure.update_xaxes(showgrid=False).update_xaxes(title_text=line.unit, row=len(panels))
    figure.update_yaxes(title_text="rank", autorange="reversed", dtick=steps, showgrid=False, zeroline=False)
    # Cividis is even in lightness, and so also reads in grey.
    colors = {"colorscale": "Cividis", "cmin": 0, "cmax": 100}
    figure.update_coloraxes(colorbar={"thickness": 10, "ticksuffix": "%", "outlinewidth": 0}, **colors)
    return styled(figure, len(panels) * panel_px + _MARGINS_PX)


def scaling_lines(rows: list[Compared]) -> Any:
    figure = make_subplots(rows=3, cols=1, shared_xaxes=True, vertical_spacing=0.05)
    by_strategy = grouped(sorted(rows, key=lambda row: row.gpus), lambda row: row.summary.strategy or "")
    for position, (strategy, own) in enumerate(by_strategy.items()):
        series = {
            "speed-up": [row.speedup for row in own],
            "efficiency, %": [row.efficiency_percent for row in own],
            "GPU energy, J": [row.summary.gpu_energy_J for row in own],
        }
        for panel, (title, values) in enumerate(series.items(), 1):
            line = go.Scatter(
                x=[row.gpus for row in own],
                y=values,
                name=short_label(strategy),
                legendgroup=strategy,
                showlegend=panel == 1,
                mode="lines+markers",
                line=line_style(position),
                marker={"size": 9, "symbol": position % 8},
            )
            figure.add_trace(line, row=panel, col=1).update_yaxes(title_text=title, rangemode="tozero", row=panel)
    figure.update_xaxes(type="log", tickvals=sorted({row.gpus for row in rows})).update_xaxes(title_text="GPUs", row=3)
    return styled(figure, 520)
