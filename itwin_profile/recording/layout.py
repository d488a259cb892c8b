"""Where a recording's files lie."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 2
EVENTS_SUFFIX = ".events.jsonl"
RESCUE_PREFIX = "itwin-profile-"  # of the temporary folder that gets a stream which its own disk would not take
PART_BYTES = 10**9  # A binary file rolls over at this size, which any file system and artifact store takes.
# The limits of a recording, far above any real job's.
MAX_FILE_BYTES = 5 * 10**9
MAX_LINE_BYTES = 16 * 10**6
MAX_RANKS = 262_144
MAX_CALL_S = 366 * 86400


def new_id() -> str:
    """Unique across machines, and sorts by time."""
    seconds, ticks = divmod(int(time.time() * 0x1000), 0x1000)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{ticks:03x}{os.urandom(2).hex()[:3]}"


def rank_folder(job_folder: Path, global_rank: int) -> Path:
    return job_folder / f"rank-{global_rank:05d}"


def make_job_folder(folder: Path, is_private: bool) -> None:
    """A recording has the job's params and lines of its code, so by default only its owner can open it."""
    folder.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)


@dataclass(frozen=True)
class StreamFiles:
    """The files that one writer appends to. A trainer's log has only `events` and `artifacts`."""

    folder: Path
    stream_id: str

    @property
    def events(self) -> Path:
        return self.folder / f"{self.stream_id}{EVENTS_SUFFIX}"

    @property
    def samples(self) -> Path:
        return self.folder / f"{self.stream_id}.samples.bin"

    @property
    def tallies(self) -> Path:
        return self.folder / f"{self.stream_id}.tallies.bin"

    @property
    def profile(self) -> Path:
        return self.folder / f"{self.stream_id}.profile.jsonl"

    @property
    def artifacts(self) -> Path:
        return self.folder / f"{self.stream_id}.artifacts"

    def existing(self) -> list[Path]:
        """Every file but the artifacts. The events come last, since a reader finds a stream by them."""
        paths = [*parts_of(self.samples), *parts_of(self.tallies), self.profile, self.events]
        return [path for path in paths if path.exists()]


def part_path(path: Path, number: int) -> Path:
    """A file that has rolled over goes on in `<name>.1`, `<name>.2` and so on."""
    return path.with_name(f"{path.name}.{number}") if number else path


def parts_of(path: Path) -> list[Path]:
    parts = [path]
    while (part := part_path(path, len(parts))).exists():
        parts.append(part)
    return parts


def find_streams(job_folder: Path, global_rank: int | None = None) -> list[StreamFiles]:
    ranks = "rank-*" if global_rank is None else rank_folder(job_folder, global_rank).name
    found = sorted(job_folder.glob(f"{ranks}/*{EVENTS_SUFFIX}"))
    return [StreamFiles(path.parent, path.name.removesuffix(EVENTS_SUFFIX)) for path in found]


def stream_ids(folder: Path) -> list[str]:
    """The streams in a rank's folder, oldest first."""
    return sorted(path.name.removesuffix(EVENTS_SUFFIX) for path in folder.glob(f"*{EVENTS_SUFFIX}"))
