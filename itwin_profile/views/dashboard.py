"""The dashboard's page. All text goes in as escaped HTML, since Streamlit's own elements would read it as Markdown."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

from itwin_profile.analysis.live import JobStatus, LiveJob, SourceProblem, State
from itwin_profile.analysis.results import Summary
from itwin_profile.common.redaction import describe
from itwin_profile.common.units import format_duration
from itwin_profile.errors import ProfileError, import_extra
from itwin_profile.recording.layout import find_streams
from itwin_profile.recording.reader import job_folders

st = import_extra("streamlit", "dashboard")  # First, so that a missing plotly is not put down to another extra.

from itwin_profile.views import figures, live_figures, live_tables, tables  # noqa: E402

_REFRESH_S = 1.0
_LIST_JOBS_EVERY_S = 3.0
_MAX_OPEN_JOBS = 4
_NEWEST = "Newest job"
_PLOT = {"theme": None, "config": {"displayModeBar": False}}


@dataclass(frozen=True)
class DashboardFrame:
    """What one refresh shows."""

    status: JobStatus
    lines: Any = None
    timeline: Any = None
    heatmap: Any = None
    recent_s: float | None = None  # None while the recent part is the whole job


class JobView:
    """Shared by all browser tabs that show the job."""

    def __init__(self, job: LiveJob) -> None:
        self._job, self._lock = job, threading.Lock()
        self._drawn: dict[str, tuple[object, Any]] = {}

    def frame(self, only_recent: bool) -> DashboardFrame:
        with self._lock:
            status, streams = self._job.refresh(), self._job.streams
            if not streams or status.summary is None:
                return DashboardFrame(status)
            gpus, recent_s = len(status.summary.gpus), min(each.recent_s for each in streams)
            is_long = status.summary.duration_s > recent_s
            only_recent &= is_long
            # A chart of the whole job changes only when a cell fills.
            rows = [each.duration_s for each in streams]
            cells = rows if status.has_ended else [each.duration_s // each.cell_s for each in streams]

            def draw(name: str, version: object, make: Callable[[], Any]) -> Any:
                if name not in self._drawn or self._drawn[name][0] != version:
                    self._drawn[name] = (version, make())
                return self._drawn[name][1]

            def lines() -> Any:
                return live_figures.gpu_lines(streams, only_recent)

            def whole_job(figure: Callable[..., Any]) -> Any:
                return figure([each.even_call() for each in streams]).update_layout(uirevision="kept")

            is_crowd = gpus > live_figures.MAX_LINES
            return DashboardFrame(
                status,
                draw(f"lines {only_recent}", rows if only_recent else cells, lines) if gpus else None,
                draw("timeline", cells, lambda: whole_job(figures.timeline)),
                draw("heatmap", cells, lambda: whole_job(figures.rank_heatmap)) if is_crowd else None,
                recent_s if is_long else None,
            )


class JobCatalog:
    """The jobs on offer: those in a savedir, or one job and its neighbours, or one that comes from Prometheus."""

    def __init__(self, path: Path, ask_source: Callable[[], SourceProblem | None] | None = None) -> None:
        self.path, self.ask_source = path, ask_source
        self._lock = threading.Lock()
        self._views: dict[Path, JobView] = {}
        self._jobs: list[Path] = []
        self._listed_at = -_LIST_JOBS_EVERY_S

    def jobs(self) -> list[Path]:
        """The newest first."""
        with self._lock:
            if time.monotonic() - self._listed_at >= _LIST_JOBS_EVERY_S:
                savedir = self.path.parent if find_streams(self.path) else self.path
                self._jobs = job_folders(savedir)[::-1] if savedir.is_dir() else []
                self._listed_at = time.monotonic()
            return self._jobs

    def view(self, folder: Path) -> JobView:
        with self._lock:
            known = self._views.pop(folder, None)  # Put back last, so that the least recently used goes first.
            self._views[folder] = known or JobView(LiveJob(folder, self.ask_source))
            if len(self._views) > _MAX_OPEN_JOBS:
                del self._views[next(iter(self._views))]
            return self._views[folder]

    def forget(self, folder: Path) -> None:
        with self._lock:
            self._views.pop(folder, None)


def show(catalog: JobCatalog) -> None:
    st.set_page_config(page_title="itwin-profile", layout="wide")
    st.html(f"<style>{resources.files(__package__).joinpath('dashboard.css').read_text('utf-8')}</style>")
    st.fragment(_show_job, run_every=_REFRESH_S)(catalog)


def _show_job(catalog: JobCatalog) -> None:
    heading, picker = st.columns([3, 1], vertical_alignment="center")
    folder = catalog.path
    try:
        folder = catalog.path if catalog.ask_source else _pick_job(catalog, picker)
        frame = catalog.view(folder).frame(only_recent=not st.session_state.get("whole_job", False))
    except (ProfileError, OSError) as error:  # Deleted, or on a disk that has gone.
        catalog.forget(folder)
        frame = DashboardFrame(JobStatus(State.SOURCE_DOWN, f"The recording cannot be read ({describe(error)})."))
    status, summary = frame.status, frame.status.summary
    state = _tag("span", status.state.value, f"state {status.state.name.lower()}")
    heading.html(f"{_tag('h1', folder.name)}<p>{state} {_tag('span', status.detail, 'detail')}</p>")
    if summary is not None:
        _show_summary(frame, summary)


def _pick_job(catalog: JobCatalog, column: Any) -> Path:
    if not (jobs := catalog.jobs()):
        return catalog.path
    by_name = {_NEWEST: jobs[0], **{job.name: job for job in jobs}}
    # The choice is kept apart from the widget, which starts afresh when a new job changes its options.
    chosen = st.session_state.get("chosen_job", catalog.path.name if catalog.path in jobs else _NEWEST)
    position = list(by_name).index(chosen) if chosen in by_name else 0
    st.session_state["chosen_job"] = column.selectbox("Job", list(by_name), position, key="job")
    return by_name[st.session_state["chosen_job"]]


def _show_summary(frame: DashboardFrame, summary: Summary) -> None:
    tiles = (_tag("span", name) + _tag("b", value) for name, value in live_tables.headline(frame.status, summary))
    warning = _tag("p", tables.SIMULATED_NOTE, "warning") if summary.simulated else ""
    st.html(f"{warning}<div class='figures'>{_each('div', tiles)}</div>")
    charts, words = st.columns([5, 2], gap="medium")
    with charts:
        if frame.lines is not None:
            st.plotly_chart(frame.lines, key="lines", **_PLOT)
            if frame.recent_s:
                st.toggle(f"Show the whole job, not the last {format_duration(frame.recent_s)}", key="whole_job")
            st.html(_table(live_tables.gpu_table(frame.status, summary)))
        if frame.heatmap is not None:
            st.html(_tag("h2", "Every rank") + _tag("p", f"Only {live_figures.MAX_LINES} GPUs have lines.", "detail"))
            st.plotly_chart(frame.heatmap, key="heatmap", **_PLOT)
        if frame.timeline is not None:
            st.html(_tag("h2", "The whole job"))
            st.plotly_chart(frame.timeline, key="timeline", **_PLOT)
    words.html(_findings(summary))


def _findings(summary: Summary) -> str:
    cards = [
        f"<div class='finding'>{_tag('b', each.kind.replace('_', ' '))}{_tag('p', each.message)}</div>"
        for each in summary.findings
    ]
    parts = [_tag("h2", "Findings"), _tag("p", summary.verdict), *(cards or [_tag("p", "No findings.", "detail")])]
    if notes := [note for note in tables.quality_notes(summary) if not note.endswith("still running")]:
        parts += [_tag("h2", "Data quality"), f"<ul class='detail'>{_each('li', map(escape, notes[:12]))}</ul>"]
    return "".join(parts)


def _table(table: tables.Table) -> str:
    rows = [_each("th", map(escape, table.columns)), *(_each("td", map(escape, row)) for row in table.rows)]
    return f"<div class='scroll'><table>{_each('tr', rows)}</table></div>"


def _tag(name: str, text: str, classes: str = "") -> str:
    return f"<{name} class='{classes}'>{escape(text)}</{name}>"


def _each(name: str, markup: Iterable[str]) -> str:
    return "".join(f"<{name}>{inner}</{name}>" for inner in markup)
