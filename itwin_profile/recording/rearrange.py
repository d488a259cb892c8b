"""Changes to streams that have ended: moving one into or out of a job, and adding what was learnt later."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from itwin_profile.common.ranks import Rank
from itwin_profile.recording import events
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.reader import Stream

BEFORE_RANKS = "before-ranks"  # In a job's folder: what helpers and launchers measured, which no total counts.


def move_stream(files: StreamFiles, folder: Path) -> StreamFiles:
    folder.mkdir(parents=True, exist_ok=True)
    for path in (files.events, files.samples, files.profile):
        if path.exists():
            shutil.move(path, folder / path.name)
    return StreamFiles(folder, files.stream_id)


def set_aside(files: StreamFiles) -> None:
    move_stream(files, files.folder.parent / BEFORE_RANKS / files.folder.name)


def add_as_rank(stream: Stream, job_folder: Path, rank: Rank) -> StreamFiles:
    _, *rest = events.read_lines(stream.files.events)
    start = events.encode(replace(stream.start, rank=rank).to_event())
    lines = (line.replace(_rank_params(stream.start.rank), _rank_params(rank)) for line in rest)
    stream.files.events.write_bytes(b"".join([start, *lines]))
    return move_stream(stream.files, rank_folder(job_folder, rank.global_rank))


def append_event(files: StreamFiles, event: str, **content: Any) -> None:
    with files.events.open("ab") as file:
        file.write(events.encode({"event": event, **content}))


def _rank_params(rank: Rank) -> bytes:
    return f'"global_rank":"{rank.global_rank}","global_world_size":"{rank.world_size}"'.encode()
