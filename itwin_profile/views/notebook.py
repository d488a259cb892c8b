"""A job in a notebook. It is plain HTML and a picture, which every front end shows and a saved notebook keeps."""

import io
from html import escape

from itwin_profile.analysis.advice import format_gain
from itwin_profile.analysis.charts import Charts
from itwin_profile.analysis.results import Summary
from itwin_profile.errors import import_extra
from itwin_profile.timeline.calls import Call
from itwin_profile.views import answer, tables

_MAX_ROWS = 8
_MAX_LABEL_LENGTH = 30
_CELL = "style='text-align: left; padding-right: 12px'"


def summary_html(summary: Summary) -> str:
    """It sets no colours, and so follows the notebook's theme."""
    parts = [_quoted(banner.title, banner.text) for banner in answer.banners(summary)]
    parts.append(f"<p><b>{escape(answer.verdict(summary))}</b></p>")
    for finding in answer.top_findings(summary)[0]:
        parts.append(_quoted(f"{finding.title}.", finding.evidence, f"Try: {finding.advice} {format_gain(finding)}"))
    parts += [_quoted(f"{each.title}.", each.message) for each in summary.opportunities]
    if not (summary.findings or summary.opportunities) and summary.knows_idle_time:
        parts.append(f"<p>{escape(answer.without_findings(summary))}</p>")
    totals = tables.Table("", ["Figure", "Value"], [list(pair) for pair in tables.totals(summary)])
    causes = tables.cause_table(summary)
    both = _table(totals, len(totals.rows))
    if causes.rows:
        both += _table(causes, _MAX_ROWS)
    parts.append(f"<div style='display: flex; flex-wrap: wrap; gap: 24px; align-items: flex-start'>{both}</div>")
    return f"<div class='tex2jax_ignore mathjax_ignore'>{''.join(parts)}</div>"


def _quoted(title: str, *lines: str) -> str:
    text = "<br>".join(map(escape, lines))
    return f"<p style='border-left: 4px solid #d97706; padding-left: 10px'><b>{escape(title)}</b> {text}</p>"


def _table(table: tables.Table, max_rows: int) -> str:
    rows = [("th", table.columns), *(("td", row) for row in table.rows[:max_rows])]
    lines = ("".join(f"<{tag} {_CELL}>{escape(text)}</{tag}>" for text in row) for tag, row in rows)
    caption = f"<caption>{escape(table.title)}</caption>" if table.title else ""
    return f"<table style='margin: 0'>{caption}{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def timeline_png(calls: list[Call]) -> bytes:
    """Without pyplot, whose figures and backend are the user's."""
    line = Charts(calls)
    (edges, strips), curves = line.strips(), line.curves()
    heights = [1.3, 1.3]
    if strips:
        heights.append(0.2 * len(strips))
    figure = import_extra("matplotlib.figure", "notebook").Figure((8, sum(heights) + 0.8), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for panel, curve, color in zip(panels, curves, ("#3b82f6", "#d97706"), strict=False):
        panel.plot(curve.times, curve.values, color=color, marker="." if len(curve.times) < 20 else "")
        panel.set(
            ylabel=curve.title, ylim=(0, 105 if curve is curves[0] and line.has_gpus else 1.1 * panel.get_ylim()[1])
        )
        panel.grid(alpha=0.3)
    if strips:
        panels[2].pcolormesh(edges, range(len(strips) + 1), list(strips.values()), cmap="Greens", vmin=0, vmax=1.2)
        names = [name[:_MAX_LABEL_LENGTH] for name in strips]
        panels[2].set_yticks([row + 0.5 for row in range(len(strips))], names, parse_math=False)
        panels[2].invert_yaxis()
    panels[-1].set_xlabel(line.unit)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
    return picture.getvalue()
