"""What the dashboard shows at each refresh. `pages/dashboard.js` puts it into the page."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from itwin_profile.analysis.live import JobStatus, LiveJob, SourceProblem, State
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ProfileError, import_extra
from itwin_profile.recording.layout import find_streams
from itwin_profile.recording.reader import job_folders

import_extra("plotly", "dashboard")  # First, so that its lack is not put down to another extra.

from itwin_profile.views import answer, figures, live_figures, live_tables, pages, tables  # noqa: E402

_LIST_JOBS_EVERY_S = 3.0
_MAX_OPEN_JOBS = 4
_MAX_NOTES = 12
_NO_FIGURES = dict.fromkeys(("lines", "heatmap", "timeline"), "")


class JobView:
    """Shared by all browser tabs that show the job."""

    def __init__(self, job: LiveJob) -> None:
        self._job, self._lock = job, threading.Lock()
        self._drawn: dict[str, tuple[object, str]] = {}

    def frame(self, only_recent: bool) -> dict[str, Any]:
        with self._lock:
            status, streams = self._job.refresh(), self._job.streams
            if not streams or status.summary is None:
                return _frame(status)
            gpus, is_long = (
                len(status.summary.gpus),
                status.summary.duration_s > min(stream.recent_s for stream in streams),
            )
            only_recent &= is_long
            # A chart of the whole job changes only when a cell fills.
            rows = [stream.duration_s for stream in streams]
            cells = rows if status.has_ended else [stream.duration_s // stream.cell_s for stream in streams]

            def draw(name: str, version: object, make: Callable[[], Any]) -> str:
                if name not in self._drawn or self._drawn[name][0] != version:
                    self._drawn[name] = (version, make().to_json())
                return self._drawn[name][1]

            drawn = {"timeline": draw("timeline", cells, lambda: figures.timeline(self._job.even_calls()))}
            if gpus:
                version = rows if only_recent else cells
                drawn["lines"] = draw(
                    f"lines {only_recent}", version, lambda: live_figures.gpu_lines(streams, only_recent)
                )
            if gpus > live_figures.MAX_LINES:
                drawn["heatmap"] = draw("heatmap", cells, lambda: figures.rank_heatmap(self._job.even_calls()))
            return {**_frame(status), "figures": {**_NO_FIGURES, **drawn}, "is_long": is_long}


def _frame(status: JobStatus) -> dict[str, Any]:
    """With no charts."""
    macros = pages.templates().get_template("live.html").module
    markup = {"state": macros.state(status), "totals": "", "gpus": "", "findings": "", "whole_job": ""}
    if (summary := status.summary) is not None:
        notes = [note for note in tables.quality_notes(summary) if not note.endswith("still running")]
        markup["totals"] = macros.totals(answer.live_banners(summary), live_tables.headline(status, summary))
        markup["whole_job"] = "<h2>The whole job</h2>"
        markup["gpus"] = macros.gpus(live_tables.gpu_table(status, summary))
        markup["findings"] = macros.findings(summary, notes[:_MAX_NOTES])
    return {"markup": markup, "figures": _NO_FIGURES, "is_long": False}


class JobCatalog:
    """The jobs on offer: those in a savedir, or one job and its neighbours, or one that comes from Prometheus."""

    def __init__(self, path: Path, ask_source: Callable[[], SourceProblem | None] | None = None) -> None:
        self.path, self.ask_source = path, ask_source
        self._lock = threading.Lock()
        self._views: dict[Path, JobView] = {}
        self._jobs: list[Path] = []
        self._listed_at = -_LIST_JOBS_EVERY_S

    def frame(self, name: str | None, only_recent: bool) -> dict[str, Any]:
        """Of the job with this name, or else of the newest."""
        folder, jobs = self.path, {}
        try:
            jobs = {} if self.ask_source else {job.name: job for job in self.jobs()}
            folder = jobs.get(name or next(iter(jobs), ""), self.path)
            if name and name not in jobs and name != self.path.name:
                return {**_frame(JobStatus(State.WAITING, "There is no such job.")), "name": name, "jobs": list(jobs)}
            frame = self._view(folder).frame(only_recent)
        except (ProfileError, OSError) as error:  # Deleted, or on a disk that has gone.
            with self._lock:
                self._views.pop(folder, None)
            frame = _frame(JobStatus(State.SOURCE_DOWN, f"The recording cannot be read ({describe(error)})."))
        return {**frame, "name": folder.name, "jobs": list(jobs)}

    def jobs(self) -> list[Path]:
        """The newest first."""
        with self._lock:
            if time.monotonic() - self._listed_at >= _LIST_JOBS_EVERY_S:
                savedir = self.path.parent if find_streams(self.path) else self.path
                self._jobs = job_folders(savedir)[::-1] if savedir.is_dir() else []
                self._listed_at = time.monotonic()
            return self._jobs

    def _view(self, folder: Path) -> JobView:
        with self._lock:
            known = self._views.pop(folder, None)  # Put back last, so that the least recently used goes first.
            self._views[folder] = known or JobView(LiveJob(folder, self.ask_source))
            if len(self._views) > _MAX_OPEN_JOBS:
                del self._views[next(iter(self._views))]
            return self._views[folder]
