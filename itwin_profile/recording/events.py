"""The event and profile files: one JSON object per line. Every line is checked as it is read."""

import json
import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.errors import ConfigError, RecordingError
from itwin_profile.recording.layout import FORMAT_VERSION, MAX_LINE_BYTES, MAX_RANKS
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.recording.schema import is_valid
from itwin_profile.recording.warmup import EPSILON_S, MIN_AFTER_WARMUP_S
from itwin_profile.settings import SETTING_NAMES, Settings

Event = dict[str, Any]
OUTSIDE = "measured from outside"  # in place of the strategy of processes that we are not in
UNKNOWN_RANKS = "unknown_ranks"  # the kind of incident which says that the job may have more ranks
OUTLIVED = "outlived"  # the kind of incident which says that an unmeasured process went on after the command
TRAINING_THREAD = 0  # as the `thread` of a `run` event

# What a stream measures:
CALL = "call"  # code that the user has put a monitor around
COMMAND = "command"  # all that `run` was given: a script from inside, or any command from outside
SCRIPT = "script"  # a Python process below a command, which may be a rank, a launcher or a helper


@dataclass(frozen=True)
class Start:
    """A stream's first event: who wrote it, and when."""

    kind: str  # "measurement", or "log" for what a trainer logs itself
    job: JobIdentity
    rank: Rank
    unix_time: float
    host: str
    pid: int
    strategy: str
    settings: Settings = field(default_factory=Settings)
    # Recorded, since a stream's points must stay the ones that its own release has delivered.
    min_after_warmup_s: float = MIN_AFTER_WARMUP_S
    subject: str = CALL
    format: int = FORMAT_VERSION
    launcher_pid: int | None = None  # the nearest measured script above, on the same host

    def to_event(self) -> Event:
        return {"event": "start", **asdict(self)}

    @classmethod
    def from_event(cls, event: Event) -> "Start":
        settings = {name: value for name, value in event["settings"].items() if name in SETTING_NAMES}
        return cls(
            event["kind"],
            from_known_keys(JobIdentity, event["job"]),
            from_known_keys(Rank, event["rank"]),
            event["unix_time"],
            event["host"],
            event["pid"],
            event["strategy"],
            Settings(**Settings.parse({**settings, "job_id": None})),
            event.get("min_after_warmup_s", EPSILON_S),
            event.get("subject", CALL),
            event.get("format", 1),
            event.get("launcher_pid"),
        )


def encode(event: Event) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Event | None:
    """None for a line that is damaged."""
    return event if is_valid(event := _parse(line)) else None


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.lstrip(b"\0"))
    except (ValueError, RecursionError):
        return None


def read_lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    """The whole lines of a file. A last one with no end is still being written, or was cut off."""
    with path.open("rb") as file:
        file.seek(offset)
        while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
            yield line
    if len(line) == MAX_LINE_BYTES:
        raise RecordingError(f"{path} has a line of over {MAX_LINE_BYTES // 10**6} MB, which no recording has")


def read_start(path: Path) -> Start | None:
    """None if the file was cut before its first line was whole."""
    if (line := next(read_lines(path), None)) is None:
        return None
    event = _parse(line)
    if isinstance(event, dict) and type(version := event.get("format")) is int and version > FORMAT_VERSION:
        raise RecordingError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade itwin-profile"
        )
    with suppress(TypeError, KeyError):
        if event["rank"]["world_size"] > MAX_RANKS:
            raise RecordingError(f"{path} is of a job with over {MAX_RANKS:,} ranks, the limit of a recording")
    if not is_valid(event) or event["event"] != "start":
        raise RecordingError(f"{path} is damaged: it does not begin as a recording does")
    try:
        return Start.from_event(event)
    except ConfigError as error:
        raise RecordingError(f"{path} is damaged: {error}") from None


def read_last(path: Path, kind: str, containing: bytes = b"") -> Event | None:
    """The last sound event of one kind, from a file that may be long, empty or missing."""
    found = map(decode, _lines_backwards(path, containing or f'"{kind}"'.encode()))
    return next((event for event in found if event and event["event"] == kind), None)


def read_spread(path: Path, count: int) -> list[Event]:
    """About `count` sound events, from all over a file that may be long."""
    lines = {}
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        for offset in range(0, size, size // count + 1):
            file.seek(offset)
            if offset:
                file.readline(MAX_LINE_BYTES)
            line = file.readline(MAX_LINE_BYTES)
            lines[file.tell()] = line
    return list(filter(None, map(decode, lines.values())))


def ends_soundly(path: Path) -> bool:
    line = next(_lines_backwards(path, b""), b"")
    return line.endswith(b"\n") and decode(line) is not None


def _lines_backwards(path: Path, containing: bytes) -> Iterator[bytes]:
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        start = len(data)
        while start > 0 and (found := data.rfind(containing, 0, start - 1)) >= 0:
            start = data.rfind(b"\n", 0, found) + 1
            yield data[start : min(data.find(b"\n", found) + 1 or len(data), start + MAX_LINE_BYTES)]
