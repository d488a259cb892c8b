"""Tables in the terminal. Text from users is never read as markup or as an escape sequence."""

import os
import re
from collections.abc import Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from itwin_profile.analysis.advice import format_gain
from itwin_profile.analysis.results import Summary
from itwin_profile.common.units import format_ranks
from itwin_profile.views import answer, tables

_MAX_ROWS = 16
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def make_console(stderr: bool = False) -> Console:
    """Output that is piped is wrapped only if COLUMNS asks for that."""
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal or "COLUMNS" in os.environ else 200
    return console


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("?", text), style)


def render_table(table: tables.Table, max_rows: int | None = None) -> RenderableType:
    rows = table.rows[:max_rows]
    rendered = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        rendered.add_column(column, overflow="fold")
    for row in rows:
        rendered.add_row(*map(plain, row))
    notes = [table.note, f"and {len(table.rows) - len(rows)} more: see --json" if len(rows) < len(table.rows) else ""]
    return Group(plain(f"\n{table.title}", "bold"), rendered, *(plain(note, "dim") for note in notes if note))


def render_summary(summary: Summary) -> RenderableType:
    return Group(*_summary_parts(summary))


def _summary_parts(summary: Summary) -> Iterator[RenderableType]:
    yield plain(f"Job {summary.job_id} ({summary.state})", "bold")
    yield from (
        plain(str(banner), "bold red" if banner.is_severe else "bold yellow") for banner in answer.banners(summary)
    )
    for group in ending.groups if (ending := summary.ending or summary.hang) else ():
        lines = [f"{format_ranks(group.ranks).capitalize()}:", *(f"  {frame}" for frame in group.stack[-8:])]
        yield from (plain(f"   {line}", "dim") for line in lines if group.stack)
    yield from map(plain, (answer.verdict(summary), answer.total_sentence(summary)))
    for number, finding in enumerate(summary.findings, 1):
        yield plain(f"\n{number}. {finding.title} ({finding.kind})", "bold yellow")
        lines = [finding.evidence, *(finding.stack or [])[-8:], f"Try: {finding.advice}", format_gain(finding)]
        yield from (Padding(plain(line), (0, 0, 0, 3), expand=False) for line in lines if line)
    for chance in summary.opportunities:
        yield plain(f"\nOpportunity: {chance.title} ({chance.kind})", "bold cyan")
        yield Padding(plain(chance.message), (0, 0, 0, 3), expand=False)
    if not (summary.findings or summary.opportunities) and summary.knows_idle_time:
        yield plain(answer.without_findings(summary), "green" if answer.is_healthy(summary) else "")
    figures = RichTable.grid(padding=(0, 2))
    for name, value in tables.totals(summary):
        figures.add_row(plain(name, "dim"), plain(value))
    yield from ("", figures)
    details = [
        tables.gpu_table(summary),
        tables.cause_table(summary),
        tables.phase_table(summary),
        tables.request_table(summary),
    ]
    yield from (render_table(table, _MAX_ROWS) for table in details if table.rows)
    yield plain("\nData quality", "bold")
    yield from (plain(f"- {note}") for note in tables.quality_notes(summary)[:_MAX_ROWS])
