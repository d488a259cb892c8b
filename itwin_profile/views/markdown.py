"""Markdown for a pull request or a CI job's summary. The names of users' jobs and files stay text in it."""

import re
from collections.abc import Iterable

from itwin_profile.analysis.comparison import Compared
from itwin_profile.views import comparison
from itwin_profile.views.tables import Table

_MARKUP = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")  # An underscore inside a word means nothing.
# GitHub would notify a user, link an issue or an address, or set a formula. A space of no width prevents that.
_LIVE_TEXT = re.compile(r"@(?=\w)|#(?=\d)|:(?=//)|\bwww(?=\.)")


def as_markdown(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", " ".join(text.split())).replace("&", "&amp;")
    text = _LIVE_TEXT.sub(r"\g<0>&ZeroWidthSpace;", text)
    return text.replace("<", "&lt;").replace("~", "&#126;").replace("$", "&#36;")


def comparison_markdown(rows: list[Compared], failures: list[str]) -> str:
    blocks = [f"### GPU comparison: {as_markdown(comparison.headline(rows))}"]
    blocks += [f"> **Gate failed:** {as_markdown(failure)}." for failure in failures]
    blocks += [f"> **{as_markdown(each.title)}** {as_markdown(each.text)}" for each in comparison.banners(rows)]
    blocks += [_table(table) for table in comparison.tables(rows) if table.rows]
    blocks += map(as_markdown, comparison.sentences(rows))
    blocks += [f"Warning: {as_markdown(warning)}." for row in rows for warning in row.warnings]
    return "\n\n".join(blocks)


def _table(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(as_markdown, cells))} |"

    lines = [line(table.columns), line("---" for _ in table.columns), *map(line, table.rows)]
    return "\n".join(lines) + (f"\n\n{table.note}" if table.note else "")
