"""A job's live table in the terminal."""

import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from itwin_profile.analysis.live import JobStatus, LiveJob, State
from itwin_profile.errors import RecordingError
from itwin_profile.recording.reader import open_recording
from itwin_profile.views import answer, live_tables
from itwin_profile.views.terminal import plain, render_summary, render_table

_REFRESH_S = 1.0
_PIPED_REFRESH_S = 10.0  # Each table stays in a log, so they come seldom, and when the state changes.
_STYLES = {State.LIVE: "bold green", State.SOURCE_DOWN: "bold red", State.RANK_STOPPED: "bold red"}


def watch_job(path: Path, console: Console, prices: dict[str, float]) -> None:
    """Returns once the job has ended, leaving its summary. `path` is a job's folder or a savedir, even a future one."""
    job: LiveJob | None = None
    shown_state, shown_at, had_ended = None, 0.0, True
    with Live(console=console, auto_refresh=False, transient=True) as screen:
        while True:
            job = job or _find(path, prices)
            status = job.refresh() if job else JobStatus(State.WAITING, f"There is no recording in {path} yet.")
            if status.has_ended and had_ended:  # One more look, for rows that were on their way to the disk.
                break
            had_ended = status.has_ended
            if console.is_terminal:
                screen.update(Group(*_parts(status)), refresh=True)
            elif status.state != shown_state or time.monotonic() - shown_at >= _PIPED_REFRESH_S:
                shown_state, shown_at = status.state, time.monotonic()
                console.print(Group(*_parts(status)), "")
            time.sleep(_REFRESH_S)
    assert status.summary is not None
    console.print(render_summary(status.summary))


def _find(path: Path, prices: dict[str, float]) -> LiveJob | None:
    try:
        return LiveJob(open_recording(path).folder, prices=prices)
    except RecordingError:
        if path.is_file() or any(path.glob("**/rank-*/*.samples.bin")):
            raise  # Waiting would not help.
        return None


def _parts(status: JobStatus) -> Iterator[RenderableType]:
    summary, state = status.summary, plain(status.state.value, _STYLES.get(status.state, "bold yellow"))
    yield Text.assemble(plain(f"Job {summary.job_id}  " if summary else "", "bold"), state, plain(f"  {status.detail}"))
    if summary is None:
        return
    yield from (plain(str(banner), "bold yellow") for banner in answer.live_banners(summary))
    figures = live_tables.headline(status, summary)
    yield Text("   ").join(Text.assemble(plain(f"{name} ", "dim"), plain(value)) for name, value in figures)
    if (table := live_tables.gpu_table(status, summary)).rows:
        yield render_table(table)
    for finding in summary.findings[:3]:
        yield Text.assemble(plain(f"\n{finding.kind}: ", "yellow"), plain(finding.evidence))
    for chance in summary.opportunities[:1]:
        yield Text.assemble(plain(f"\n{chance.kind}: ", "cyan"), plain(chance.evidence))
