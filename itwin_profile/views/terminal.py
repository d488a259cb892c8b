"""Tables in the terminal. Text from users is never read as markup or as an escape sequence."""

import re
from collections.abc import Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from itwin_profile.analysis.results import Summary
from itwin_profile.views import tables

_MAX_ROWS = 16
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def make_console(stderr: bool = False) -> Console:
    """Output that is piped is not wrapped to a terminal's width."""
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    return console


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("?", text), style)


def render_table(table: tables.Table, max_rows: int | None = None) -> RenderableType:
    rows = table.rows[:max_rows]
    rendered = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        rendered.add_column(column, overflow="fold")
    for row in rows:
        rendered.add_row(*map(plain, row))
    notes = [table.note, f"and {len(table.rows) - len(rows)} more: see --json" if len(rows) < len(table.rows) else ""]
    return Group(plain(f"\n{table.title}", "bold"), rendered, *(plain(note, "dim") for note in notes if note))


def render_summary(summary: Summary, brief: bool = False) -> RenderableType:
    return Group(*_summary_parts(summary, brief))


def _summary_parts(summary: Summary, brief: bool) -> Iterator[RenderableType]:
    yield plain(f"Job {summary.job_id} ({tables.state(summary)})", "bold")
    if summary.simulated:
        yield plain(tables.SIMULATED_NOTE, "bold yellow")
    yield plain(summary.verdict)
    figures = RichTable.grid(padding=(0, 2))
    for name, value in tables.totals(summary):
        figures.add_row(plain(f"  {name}", "dim"), plain(value))
    yield figures
    if summary.findings:
        yield plain("\nFindings", "bold")
    for number, finding in enumerate(summary.findings, 1):
        yield Text.assemble(plain(f"{number}. {finding.kind}: ", "yellow"), plain(finding.message))
        yield from (plain(f"     {line}", "dim") for line in (finding.stack or [])[-8:])
    if not brief:
        details = [tables.gpu_table(summary), tables.cause_table(summary), tables.phase_table(summary)]
        yield from (render_table(table, _MAX_ROWS) for table in details if table.rows)
    if notes := summary.quality if brief else tables.quality_notes(summary):
        yield plain("\nData quality", "bold")
        yield from (plain(f"- {note}") for note in notes[:_MAX_ROWS])
