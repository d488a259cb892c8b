"""How far each stream has been delivered. That is kept in tags of the run, so that any process can carry on.

A tag is named after one stream. Once that is whole, the rank's next stream takes the tag over, so a job of
many calls has few tags.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from itwin_profile.common.log import suppress_and_log
from itwin_profile.delivery.series import SeriesOffset
from itwin_profile.errors import RecordingError
from itwin_profile.loggers.entries import Tags
from itwin_profile.loggers.mlflow.client import Run
from itwin_profile.recording.layout import StreamFiles
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.recording.reader import open_stream

_PREFIX = "itwin_profile.delivered."
_OUR_TAGS = re.compile(r"host$|gpu_|slurm_|monitor$|best_model_")


@dataclass(frozen=True)
class DeliveryProgress:
    """One tag: the newest of the streams that it stands for, and that stream's position."""

    first_stream: str
    stream: str
    kind: str = "measurement"
    position: Sequence[int] = (0, 0)
    began_at: SeriesOffset = field(default_factory=SeriesOffset)
    reached: SeriesOffset = field(default_factory=SeriesOffset)
    is_whole: bool = False
    users_tags: Sequence[str] = ()  # those that the run had before we came, and that we would write too
    has_refusals: bool = False  # whether the tracker has refused something before this position

    @classmethod
    def all_of(cls, run: Run) -> list["DeliveryProgress"]:
        found = []
        for key in (key for key in run.tags if key.startswith(_PREFIX)):
            with suppress_and_log(f"the tag {key} is not as we wrote it"):
                first, values = key.removeprefix(_PREFIX), json.loads(run.tags[key])
                offsets = {name: from_known_keys(SeriesOffset, values[name]) for name in ("began_at", "reached")}
                found.append(from_known_keys(cls, {"stream": first, **values, **offsets, "first_stream": first}))
        return found

    def to_tag(self) -> Tags:
        values = {name: value for name, value in asdict(self).items() if name != "first_stream"}
        return Tags({_PREFIX + self.first_stream: json.dumps(values, separators=(",", ":"))})


def find_progress(run: Run, files: StreamFiles, kind: str, local_ids: Collection[str]) -> DeliveryProgress | None:
    """None for a stream of which the run has nothing. `local_ids` are the streams in the same folder."""
    tags = DeliveryProgress.all_of(run)
    if own := next((each for each in tags if each.stream == files.stream_id), None):
        return own
    for each in tags:
        if each.kind == kind and each.first_stream in local_ids and each.first_stream <= files.stream_id < each.stream:
            return replace(each, stream=files.stream_id, is_whole=True)
    return None


def new_progress(
    run: Run, files: StreamFiles, kind: str, local_ids: list[str], offset: SeriesOffset
) -> DeliveryProgress:
    """For a stream's first batch. `offset` is from the earlier calls in the same folder."""
    earlier = (
        open_stream(StreamFiles(files.folder, stream_id))
        for stream_id in reversed(local_ids)
        if stream_id < files.stream_id
    )
    first_stream, previous = files.stream_id, None
    with suppress(RecordingError):
        previous = next((other.files.stream_id for other in earlier if other and other.start.kind == kind), None)
    others = DeliveryProgress.all_of(run)
    users_tags = {key for other in others for key in other.users_tags} if others else filter(_OUR_TAGS.match, run.tags)
    for other in others:
        if other.stream < files.stream_id:  # It may have run on another machine.
            offset = offset.combine(other.reached, max)
        if other.stream == previous and other.is_whole:
            first_stream = other.first_stream
    return DeliveryProgress(first_stream, files.stream_id, kind, (0, 0), offset, offset, False, sorted(users_tags))
