"""The summary of one rank's part of one call, or of a span of that, for `GPUMonitor.summary`."""

import time
from collections.abc import Sequence
from pathlib import Path

from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.summary import summarize_calls
from itwin_profile.errors import RecordingError
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.reader import Stream, open_stream
from itwin_profile.timeline.calls import load_call
from itwin_profile.timeline.parts import part_of

_CUT_TIMEOUT_S = 8.0  # A counter that is read seldom takes 4.5 s to pass an edge.
_CHECK_PERIOD_S = 0.1


def summarize_call(job_folder: Path, rank: int, call_id: str, edges_s: Sequence[float] = ()) -> Summary:
    """`edges_s` are the start and the end of a span, at which the sampler has been asked to cut."""
    files = StreamFiles(rank_folder(job_folder, rank), call_id)
    deadline = time.monotonic() + _CUT_TIMEOUT_S
    while edges_s and not _has_reached(_open(files), edges_s[-1]) and time.monotonic() < deadline:
        time.sleep(_CHECK_PERIOD_S)
    if (stream := _open(files)) is None:
        raise RecordingError(f"nothing of this call has been recorded in {job_folder}")
    call = part_of(load_call(stream), *edges_s) if edges_s else load_call(stream)
    return summarize_calls(stream.start.job.job_id, [call], one_rank=True)


def _open(files: StreamFiles) -> Stream | None:
    return open_stream(files) if files.events.exists() else None


def _has_reached(stream: Stream | None, elapsed_s: float) -> bool:
    if stream is None:
        return False
    is_cut = any(event["elapsed_s"] == elapsed_s for event in stream.events("cut"))
    return (is_cut and stream.last_row_s > 0) or not stream.is_live
