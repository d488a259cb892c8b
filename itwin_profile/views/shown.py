"""The `Summary` that a user's program gets: it prints as the closing lines, and a notebook shows it as tables."""

from dataclasses import dataclass

from itwin_profile.analysis.results import Summary
from itwin_profile.views.answer import closing_lines


@dataclass(frozen=True, repr=False)
class ShownSummary(Summary):
    """A `Summary` that can show itself."""

    def __repr__(self) -> str:
        return "\n".join(closing_lines(self))

    def _repr_html_(self) -> str:
        from itwin_profile.views.notebook import summary_html

        return summary_html(self)


def shown(summary: Summary) -> ShownSummary:
    return ShownSummary(**vars(summary))
