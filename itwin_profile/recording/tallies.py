"""The tally file: what each series has gained since its previous tally, as fixed-size records.

A series is named once, by a `tally` event. Its name is a kind, and then what tells it from the others of that kind.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from itwin_profile.recording.files import ByteSource
from itwin_profile.recording.samples import ROW_MARK

Series = tuple[str, ...]

# The kinds of series, each with the rest of its name and its amounts.
LINE = "line"  # a `CodeLocation`: seconds, idle_s, mixed_s, mixed_idle_s
PROGRESS = "progress"  # steps, samples, tokens; dated by the host's last step
STEADY = "steady"  # steps, samples, tokens, flops; dated by the GPU where CUDA events tell
PHASE = "phase"  # its path: count, seconds
PHASE_USAGE = "phase_usage"  # a GPU's number and a path: energy_J, energy_covered_s, busy_s, busy_covered_s, error_J

AMOUNTS = 5
MAX_SERIES = 1 << 16
RECORD = struct.Struct(f"<dHH{AMOUNTS}f")
COLUMNS = [("elapsed_s", "<f8"), ("series", "<u2"), ("mark", "<u2"), ("amounts", "<f4", AMOUNTS)]  # for NumPy
_CHUNK_BYTES = 4096 * RECORD.size


class Tally(NamedTuple):
    """What one series had gained by `elapsed_s`."""

    elapsed_s: float
    series: int
    amounts: tuple[float, ...]

    def pack(self) -> bytes:
        return RECORD.pack(self.elapsed_s, self.series, ROW_MARK, *self.amounts)

    @classmethod
    def unpack(cls, record: bytes) -> "Tally":
        elapsed_s, series, _, *amounts = RECORD.unpack(record)
        return cls(elapsed_s, series, tuple(amounts))


def read_tallies(source: ByteSource) -> Iterator[Tally]:
    """For the sampler, which has no NumPy."""
    offset = 0
    while len(data := source.read(offset, _CHUNK_BYTES)) >= RECORD.size:
        whole_bytes = len(data) - len(data) % RECORD.size
        offset += whole_bytes
        for elapsed_s, series, mark, *amounts in RECORD.iter_unpack(data[:whole_bytes]):
            if mark == ROW_MARK:
                yield Tally(elapsed_s, series, tuple(amounts))
