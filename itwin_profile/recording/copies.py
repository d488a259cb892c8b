"""Finds the whole of a stream that is cut off here, because its disk was full or its folder was moved."""

import glob
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from itwin_profile.errors import RecordingError
from itwin_profile.recording.layout import RESCUE_PREFIX, StreamFiles, rank_folder
from itwin_profile.recording.reader import Recording, Stream, open_stream


def fuller_copies(recording: Recording) -> list[Path]:
    """The job's other folders in which a stream has the end that it lacks here."""
    cut_off = [stream for stream in recording.calls if stream.outcome is None and not stream.is_live]
    if not cut_off:
        return []
    folders = {Path(stream.start.settings.savedir, recording.job_id) for stream in cut_off}
    with suppress(OSError):
        folders.update(Path(tempfile.gettempdir()).glob(f"{RESCUE_PREFIX}*/{glob.escape(recording.job_id)}"))
    return sorted(folder for folder in folders if any(_has_end_of(stream, folder) for stream in cut_off))


def _has_end_of(stream: Stream, job_folder: Path) -> bool:
    with suppress(OSError, RecordingError):
        if job_folder.stat().st_uid == os.getuid():  # Anyone can write to the temporary folder.
            copy = open_stream(StreamFiles(rank_folder(job_folder, stream.global_rank), stream.files.stream_id))
            return copy is not None and copy.identity == stream.identity and copy.outcome is not None
    return False
