"""The other streams of a job that a process must read, to learn its own part in that job."""

from collections.abc import Collection
from pathlib import Path

from itwin_profile.identity.facts import FACT_EVENTS, Facts
from itwin_profile.recording.events import CALL, Event
from itwin_profile.recording.layout import StreamFiles, find_streams
from itwin_profile.recording.reader import Stream, distinct, open_stream, read_streams

_MAX_RANKS_THAT_READ_ALL = 16  # In a larger job, each rank reads only its own folder and rank 0's.


def streams_to_consult(folder: Path, ranks: Collection[int] | None) -> list[Stream]:
    """Those of `ranks`, and the others that tell what these are. A measured call needs no other."""
    if ranks is None:
        return read_streams(folder)
    own = distinct(stream for rank in ranks for stream in read_streams(folder, rank))
    if all(stream.start.subject == CALL for stream in own):
        return own
    world_size = max(stream.start.rank.world_size for stream in own)
    return distinct(filter(None, map(open_stream, _files_to_consult(folder, ranks, world_size))))


def _files_to_consult(folder: Path, ranks: Collection[int], world_size: int) -> list[StreamFiles]:
    if world_size <= _MAX_RANKS_THAT_READ_ALL:
        return find_streams(folder)
    return [files for rank in {0, *ranks} for files in find_streams(folder, rank)]


class Neighbours:
    """Follows the facts of the streams around a running one, and reads each byte once."""

    def __init__(self, own: Stream) -> None:
        self._own = own
        self._read: dict[StreamFiles, tuple[Stream, list[Event], int]] = {}  # with its facts' events, and their end
        self._facts: dict[StreamFiles, Facts] = {}

    @property
    def streams(self) -> list[Stream]:
        return [stream for stream, _, _ in self._read.values()]

    def facts(self) -> dict[object, Facts]:
        """By the streams' identities."""
        own, rank = self._own, self._own.start.rank
        if own.start.subject != CALL:
            for files in _files_to_consult(own.files.folder.parent, [rank.global_rank], rank.world_size):
                if files != own.files and (files not in self._facts or self._facts[files].is_live):
                    self._follow(files)
        return {self._read[files][0].identity: facts for files, facts in self._facts.items()}

    def _follow(self, files: StreamFiles) -> None:
        stream, events, offset = self._read.get(files) or (open_stream(files), [], 0)
        if stream is None or stream.start.kind != "measurement":
            return
        news, offset = stream.read_events(offset)
        events += [event for event in news if event["event"] in FACT_EVENTS]
        stream = Stream(files, stream.start, events)
        self._read[files], self._facts[files] = (stream, events, offset), Facts.of(stream)
