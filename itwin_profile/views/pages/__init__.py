"""The templates, the style sheet and the script of the report, the comparison and the dashboard."""

import functools
import re
from importlib import resources
from typing import Any

from itwin_profile import __version__
from itwin_profile.analysis.advice import format_gain, format_range, format_speedup
from itwin_profile.common.units import format_duration, format_energy, format_ranks
from itwin_profile.errors import import_extra
from itwin_profile.views import answer, tables


@functools.cache
def templates() -> Any:
    """Jinja's environment. It escapes all text."""
    jinja2 = import_extra("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: resources.files(__package__).joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        duration=format_duration, energy=format_energy, gain=format_gain, speedup=format_speedup, code=_with_code
    )
    environment.filters.update(ranks=format_ranks, speedup_range=format_range)
    environment.globals.update(answer=answer, tables=tables, version=__version__)
    return environment


def plotly_js() -> str:
    return str(import_extra("plotly.offline", "report").get_plotlyjs())


def _with_code(text: str) -> Any:
    """Our sentences quote a line of code between backticks."""
    markupsafe = import_extra("markupsafe", "report")
    return markupsafe.Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(markupsafe.escape(text))))
