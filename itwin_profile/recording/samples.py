"""The sample file: a JSON header line, then fixed-size rows, one per device per interval."""

import enum
import json
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from itwin_profile.recording.files import ByteSource, FileSource
from itwin_profile.recording.layout import FORMAT_VERSION, MAX_CALL_S

ABSENT = math.nan
NO_DEVICE = -1
NO_PHASE = -1
FULL_COVERAGE = 0.985  # A figure that covers less of its time is shown with its coverage.
# Ends every row, so that the zeros which a crashed network file system leaves are not read as data.
ROW_MARK = 0x5AA5


class Flag(enum.IntFlag):
    """The bits of a row's `flags`."""

    NONE = 0
    LAST_DEVICE = 1  # completes its interval
    FINAL = 2  # the interval in which the call ended
    WARMUP = 4


class Row(NamedTuple):
    """One GPU in one interval. A missing reading is NaN. Host columns repeat in each row of an interval."""

    elapsed_s: float  # the interval's end, from the start of the call
    energy_J: float = ABSENT  # cumulative
    counter_J: float = ABSENT  # the driver's counter at the interval's end
    cpu_energy_J: float = ABSENT  # cumulative
    duration_s: float = 0.0
    covered_s: float = 0.0  # how much time the energy added by this row stands for
    integrated_s: float = 0.0  # the part of it that came from power, not the counter
    age_s: float = 0.0  # how long before the interval's end the source took its reading
    power_W: float = ABSENT
    sensor_power_W: float = ABSENT
    utilization_percent: float = ABSENT
    memory_used_MiB: float = ABSENT
    temperature_C: float = ABSENT
    sm_clock_MHz: float = ABSENT
    throttle: float = ABSENT  # backends.Throttle bits
    sm_activity_percent: float = ABSENT
    tensor_activity_percent: float = ABSENT
    dram_activity_percent: float = ABSENT
    cpu_utilization_percent: float = ABSENT
    host_memory_used_MiB: float = ABSENT
    phase: int = NO_PHASE
    device: int = NO_DEVICE
    flags: int = Flag.NONE
    mark: int = ROW_MARK


# Each column's `struct` code. A float32 is too coarse for what grows through a job.
_CODES = {**dict.fromkeys(("elapsed_s", "energy_J", "counter_J", "cpu_energy_J"), "d"), "phase": "h", "device": "h"}
COLUMN_CODES = {name: {**_CODES, "flags": "H", "mark": "H"}.get(name, "f") for name in Row._fields}
HEADER = json.dumps({"format": FORMAT_VERSION, "columns": COLUMN_CODES}).encode() + b"\n"
_TIME_COLUMNS = ("elapsed_s", "duration_s", "covered_s", "integrated_s", "age_s")
_WHOLE_COLUMNS = ("phase", "device", "flags", "mark")
_MAX_VALUE = 1e15
_ROUNDING = 1e-3
_MAX_HEADER_BYTES = 1 << 14
_MAX_GPUS = 512
_USUAL_ROWS = 16  # two intervals of a node with eight GPUs


class RowFormat:
    """The layout of a sample file's rows, as its header gives it. Columns that it lacks read as missing."""

    def __init__(self, header: bytes) -> None:
        self.columns: dict[str, str] = json.loads(header)["columns"]
        is_known = all(COLUMN_CODES.get(name, code) == code in tuple("dfhH") for name, code in self.columns.items())
        if not is_known or not self.columns.keys() >= {*_TIME_COLUMNS, *_WHOLE_COLUMNS}:
            raise ValueError("not the columns of a sample file")
        self._struct = struct.Struct("<" + "".join(self.columns.values()))
        self.header_bytes, self.row_bytes = len(header), self._struct.size

    @classmethod
    def read(cls, source: ByteSource) -> "RowFormat | None":
        """None for a file whose header is damaged, or not there yet."""
        header, newline, _ = source.read(0, _MAX_HEADER_BYTES).partition(b"\n")
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return cls(header + newline) if newline else None
        return None

    def pack_interval(self, rows: list[Row]) -> bytes:
        *others, last = rows
        return b"".join(
            self._struct.pack(*row) for row in [*others, last._replace(flags=last.flags | Flag.LAST_DEVICE)]
        )

    def intervals(self, source: ByteSource, offset: int) -> Iterator[tuple[list[Row], int]]:
        """Each whole interval from the row at `offset` on, and the offset at which it ends."""
        rows, chunk_bytes = [], 2048 * self.row_bytes
        while len(data := source.read(offset, chunk_bytes)) >= self.row_bytes:
            for values in self._struct.iter_unpack(data[: len(data) - len(data) % self.row_bytes]):
                offset += self.row_bytes
                named = dict(zip(self.columns, values, strict=True))
                if is_sound(named, self.columns):
                    rows.append(Row(**{name: value for name, value in named.items() if name in COLUMN_CODES}))
                    if rows[-1].flags & Flag.LAST_DEVICE:
                        yield rows, offset
                        rows = []
            if len(data) < chunk_bytes:
                return


ROW_FORMAT = RowFormat(HEADER)


def is_sound(row: Any, columns: Iterable[str]) -> Any:
    """Whether a sampler can have written the row. Given a structured array, it answers for each of its rows."""
    verdict = (row["mark"] == ROW_MARK) & (row["duration_s"] > 0) & (row["device"] < _MAX_GPUS)
    for name in columns:
        value = row[name]
        if name in _TIME_COLUMNS:
            verdict &= (value >= -_ROUNDING) & (value <= MAX_CALL_S)
        elif name not in _WHOLE_COLUMNS:
            verdict &= ((value >= -_ROUNDING) & (value <= _MAX_VALUE)) | (value != value)
    return verdict


def read_last_interval(path: Path) -> tuple[list[Row], int]:
    """The last whole interval of a sample file, and the offset at which it ends."""
    source = FileSource(path)
    if (layout := RowFormat.read(source)) is None:
        return [], 0
    rows = (source.size - layout.header_bytes) // layout.row_bytes
    for count in (_USUAL_ROWS, 2 * _MAX_GPUS):
        intervals = list(layout.intervals(source, layout.header_bytes + max(rows - count, 0) * layout.row_bytes))
        if len(intervals) > 1:  # The first may lack its first rows.
            break
    return intervals[-1] if intervals else ([], 0)


def or_absent(value: float | None) -> float:
    return ABSENT if value is None else value


def or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def energy_method(covered_s: float, integrated_s: float) -> str:
    if covered_s <= 0:
        return "unavailable"
    if integrated_s <= 0:
        return "counter"
    return "integrated" if integrated_s >= 0.99 * covered_s else "mixed"
