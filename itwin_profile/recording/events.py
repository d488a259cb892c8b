"""The event file: one JSON object per line, beginning with a `start` event."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from itwin_profile.errors import RecordingError
from itwin_profile.ranks import JobIdentity, Rank
from itwin_profile.recording.layout import FORMAT_VERSION
from itwin_profile.redaction import redact
from itwin_profile.settings import SETTING_NAMES, Settings

Event = dict[str, Any]


@dataclass(frozen=True)
class Start:
    """Who wrote a stream, and when."""

    kind: str  # "measurement", or "log" for what a trainer logs itself
    job: JobIdentity
    rank: Rank
    unix_time: float
    host: str
    pid: int
    strategy: str
    settings: Settings = field(default_factory=Settings)

    def to_event(self) -> Event:
        event = {"event": "start", "format": FORMAT_VERSION, **asdict(self)}
        event["settings"] = {
            name: redact(value) if isinstance(value, str) else value for name, value in event["settings"].items()
        }
        return event

    @classmethod
    def from_event(cls, event: Event) -> "Start":
        if event["format"] > FORMAT_VERSION:
            raise RecordingError(
                f"the recording has format {event['format']}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade itwin-profile"
            )
        values = {each.name: event[each.name] for each in fields(cls)}
        settings = {name: value for name, value in event["settings"].items() if name in SETTING_NAMES}
        values.update(job=JobIdentity(**event["job"]), rank=Rank(**event["rank"]), settings=Settings(**settings))
        return cls(**values)


def encode(event: Event) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"


def decode(data: bytes) -> Iterator[Event]:
    """The whole events in `data`. A line that is torn or damaged is passed over."""
    for line in data.split(b"\n")[:-1]:
        try:
            event = json.loads(line.lstrip(b"\0"))
        except ValueError:
            continue
        if isinstance(event, dict) and "event" in event:
            yield event


def read_start(path: Path) -> Start | None:
    """None if the file was cut before its first line was whole."""
    with path.open("rb") as file:
        event = next(decode(file.readline()), None)
    try:
        return Start.from_event(event) if event and event["event"] == "start" else None
    except (KeyError, TypeError, ValueError) as error:
        raise RecordingError(f"{path} does not begin as a recording does ({error!r})") from error


def read_last(path: Path) -> Event | None:
    """The last whole event of a file that may be long, or missing."""
    try:
        with path.open("rb") as file:
            size, tail_bytes = file.seek(0, os.SEEK_END), 1 << 13
            while True:
                file.seek(max(size - tail_bytes, 0))
                lines = file.read().split(b"\n")[:-1]
                event = next((event for line in reversed(lines) for event in decode(line + b"\n")), None)
                if event is not None or tail_bytes >= size:
                    return event
                tail_bytes *= 8
    except OSError:
        return None
