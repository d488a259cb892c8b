"""Plotly figures, for the report and the dashboard."""

import html
from typing import Any

import numpy as np

from itwin_profile.analysis.comparison import Compared
from itwin_profile.analysis.curves import job_curves, launches, resample, thin
from itwin_profile.analysis.traces import Array, Call, grouped
from itwin_profile.errors import import_extra

go = import_extra("plotly.graph_objects", "report")
make_subplots = import_extra("plotly.subplots", "report").make_subplots

BLUE, ORANGE = "#2563eb", "#d97706"
PALETTE = (BLUE, ORANGE, "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
# Unlike the colours of the idle causes, with which they would be confused.
_PHASE_COLORS = ("#99f6e4", "#0d9488", "#1e293b", "#a3e635", "#94a3b8", "#365314", "#38bdf8", "#fde047")
_MAX_POINTS, _MAX_PHASE_CELLS, _MAX_HEATMAP_CELLS = 3000, 1500, 150_000


def label(text: str) -> str:
    """Plotly reads tags and links in its labels."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def styled(figure: Any, height: int) -> Any:
    return figure.update_layout(
        template="plotly_white",
        height=height,
        margin={"l": 10, "r": 10, "t": 30, "b": 10},
        font={"family": "system-ui, sans-serif", "size": 13},
        legend={"orientation": "h", "y": 1.0, "yanchor": "bottom", "x": 0},
    )


def time_unit(duration_s: float) -> tuple[str, float]:
    return ("hours", 3600.0) if duration_s > 3 * 3600 else ("minutes", 60.0) if duration_s > 600 else ("seconds", 1.0)


class _TimeAxis:
    """Measured time: the wait between a job and its resumption is left out."""

    def __init__(self, calls: list[Call]) -> None:
        self.launches = launches(calls)
        self.starts = [min(call.host.start for call in launch) for launch in self.launches]
        self.ends = [max(call.host.start + call.duration_s for call in launch) for launch in self.launches]
        self._offsets = np.cumsum([0.0, *np.subtract(self.ends, self.starts)])
        self.duration_s = float(self._offsets[-1])
        self.unit, self._unit_s = time_unit(self.duration_s)

    def place(self, launch: int, unix_times: Array) -> Array:
        return np.asarray((unix_times - self.starts[launch] + self._offsets[launch]) / self._unit_s)


def timeline(calls: list[Call]) -> Any:
    """The job's utilisation and power (without a GPU, the host's load), under the first rank's phases."""
    axis, has_gpus = _TimeAxis(calls), any(call.gpus for call in calls)
    times, upper, lower = [], [], []
    for number, launch in enumerate(axis.launches):
        curves = job_curves(launch, launch[0].stream.start.settings.probing_interval)
        times.append(axis.place(number, (curves.edges[:-1] + curves.edges[1:]) / 2))
        hosts = [call.host for call in launch]
        upper.append(
            curves.utilization_percent if has_gpus else resample(hosts, "cpu_utilization_percent", curves.edges)
        )
        lower.append(curves.power_W if has_gpus else resample(hosts, "host_memory_used_MiB", curves.edges))
    titles = ("GPU busy, %", "GPU power, W") if has_gpus else ("CPU, % of a core", "Host memory, MiB")
    bars = _phase_bars(axis)
    heights = [0.08, 0.46, 0.46] if bars else [0.5, 0.5]
    figure = make_subplots(rows=len(heights), cols=1, shared_xaxes=True, row_heights=heights, vertical_spacing=0.04)
    for bar in bars:
        figure.add_trace(bar, row=1, col=1)
    for row, title, values, color in zip(
        (len(heights) - 1, len(heights)), titles, (upper, lower), (BLUE, ORANGE), strict=True
    ):
        x, y = thin(np.concatenate(times), np.concatenate(values), _MAX_POINTS)
        mode = "lines+markers" if len(x) < 20 else "lines"
        line = go.Scatter(x=x, y=y, name=title, mode=mode, line={"color": color, "width": 1.5}, showlegend=False)
        figure.add_trace(line, row=row, col=1).update_yaxes(title_text=title, rangemode="tozero", row=row, col=1)
    if has_gpus:
        figure.update_yaxes(range=[0, 105], row=len(heights) - 1, col=1)
    figure.update_xaxes(title_text=axis.unit, row=len(heights), col=1)
    return styled(figure, 440).update_layout(barmode="overlay", bargap=0.1)


def _phase_bars(axis: _TimeAxis) -> list[Any]:
    spans = []
    for number, launch in enumerate(axis.launches):
        call = min(launch, key=lambda each: each.rank)
        names = {event["number"]: event["path"] for event in call.stream.events("phase")}
        stride = max(round(axis.duration_s / call.stream.start.settings.probing_interval / _MAX_PHASE_CELLS), 1)
        phases, starts = call.host["phase"][::stride], (call.host["elapsed_s"] - call.host["duration_s"])[::stride]
        changes = np.flatnonzero(np.diff(phases, prepend=-2))
        edges = axis.place(number, call.host.start + np.r_[starts[changes], call.duration_s])
        spans += [
            (names[phase], *span)
            for phase, *span in zip(phases[changes], edges, np.diff(edges), strict=False)
            if phase in names
        ]
    by_name = sorted(grouped(spans, lambda span: span[0]).items(), key=lambda pair: -sum(span[2] for span in pair[1]))
    return [
        go.Bar(
            name=label(name),
            base=[span[1] for span in own],
            x=[span[2] for span in own],
            y=["phase"] * len(own),
            orientation="h",
            marker={"color": _PHASE_COLORS[position], "line": {"width": 0}},
            hoverinfo="name",
            hoverlabel={"namelength": -1},
        )
        for position, (name, own) in enumerate(by_name[: len(_PHASE_COLORS)])
    ]


def rank_heatmap(calls: list[Call]) -> Any:
    """Each rank's utilisation over time, in which an odd one out shows as a stripe."""
    axis, ranks = _TimeAxis(calls), sorted({call.rank for call in calls})
    cell_s = max(
        calls[0].stream.start.settings.probing_interval, axis.duration_s / min(_MAX_HEATMAP_CELLS / len(ranks), 600)
    )
    times, blocks = [], []
    for number, launch in enumerate(axis.launches):
        start, end = axis.starts[number], axis.ends[number]
        edges = np.linspace(start, end, max(round((end - start) / cell_s), 1) + 1)
        traces = grouped((trace for call in launch for trace in call.gpus), lambda trace: trace.stream.global_rank)
        blocks.append([resample(traces.get(rank, []), "utilization_percent", edges) for rank in ranks])
        times.append(axis.place(number, (edges[:-1] + edges[1:]) / 2))
    heatmap = go.Heatmap(
        x=np.concatenate(times),
        y=ranks,
        z=np.hstack(blocks).round().astype("float32"),
        zmin=0,
        zmax=100,
        colorscale=[[0, "#fde68a"], [0.5, "#93c5fd"], [1, "#1e3a8a"]],
        colorbar={"title": "busy, %", "thickness": 12},
        hovertemplate="rank %{y}: %{z}%<extra></extra>",
    )
    figure = go.Figure(heatmap).update_xaxes(title_text=axis.unit)
    figure.update_yaxes(title_text="rank", autorange="reversed", dtick=1 if len(ranks) <= 16 else None)
    return styled(figure, min(150 + 14 * len(ranks), 480))


def comparison_bars(rows: list[Compared]) -> Any:
    measures = {
        "Time, s": "duration_s",
        "GPU energy, J": "gpu_energy_J",
        "GPU busy, %": "gpu_utilization_percent",
        "Joules per sample": "energy_per_sample_J",
    }
    figure = make_subplots(rows=1, cols=len(measures), shared_yaxes=True, subplot_titles=list(measures))
    names = [f"{position}. {label(row.label[-40:])}" for position, row in enumerate(rows, 1)]
    for column, field in enumerate(measures.values(), 1):
        values = [getattr(row.summary, field) for row in rows]
        figure.add_trace(go.Bar(x=values, y=names, orientation="h", marker_color=BLUE, name=""), row=1, col=column)
    return styled(figure.update_yaxes(autorange="reversed"), 110 + 36 * len(rows)).update_layout(showlegend=False)


def scaling_lines(rows: list[Compared]) -> Any:
    figure = make_subplots(rows=1, cols=3, horizontal_spacing=0.09)
    by_strategy = grouped(sorted(rows, key=lambda row: row.gpus), lambda row: row.summary.strategy or "")
    for position, (strategy, own) in enumerate(by_strategy.items()):
        series = {
            "speed-up": [row.speedup for row in own],
            "efficiency, %": [row.efficiency_percent for row in own],
            "GPU energy, J": [row.summary.gpu_energy_J for row in own],
        }
        for column, (title, values) in enumerate(series.items(), 1):
            line = go.Scatter(
                x=[row.gpus for row in own],
                y=values,
                name=label(strategy),
                legendgroup=strategy,
                showlegend=column == 1,
                mode="lines+markers",
                line={"color": PALETTE[position % len(PALETTE)]},
                marker={"size": 9},
            )
            figure.add_trace(line, row=1, col=column).update_yaxes(
                title_text=title, rangemode="tozero", row=1, col=column
            )
    return styled(figure.update_xaxes(title_text="GPUs", type="log", tickvals=sorted({row.gpus for row in rows})), 320)
