"""The sample file: a JSON header line, then fixed-size rows, one per device per interval."""

import enum
import json
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from itwin_profile.recording.layout import FORMAT_VERSION

ABSENT = math.nan
NO_DEVICE = -1
NO_PHASE = -1
FULL_COVERAGE = 0.985  # A figure that covers less of its time is shown with its coverage.
# Ends every row, so that the zeros which a crashed network file system leaves are not read as data.
ROW_MARK = 0x5AA5


class Flag(enum.IntFlag):
    NONE = 0
    LAST_DEVICE = 1  # completes its interval
    FINAL = 2  # the interval in which the call ended
    WARMUP = 4


class Row(NamedTuple):
    """A reading that is missing is NaN. Host columns repeat in each row of an interval."""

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


COLUMN_CODES = dict(zip(Row._fields, "d" * 4 + "f" * 16 + "hhHH", strict=True))
_ROW = struct.Struct("<" + "".join(COLUMN_CODES.values()))
ROW_BYTES = _ROW.size
HEADER = json.dumps({"format": FORMAT_VERSION, "columns": COLUMN_CODES}).encode() + b"\n"


def pack_interval(rows: list[Row]) -> bytes:
    *others, last = rows
    return b"".join(_ROW.pack(*row) for row in [*others, last._replace(flags=last.flags | Flag.LAST_DEVICE)])


def unpack_intervals(data: bytes) -> Iterator[tuple[list[Row], int]]:
    """Each whole interval in `data`, which starts at a row, and the offset at which it ends."""
    rows = []
    for offset in range(0, len(data) - ROW_BYTES + 1, ROW_BYTES):
        row = Row._make(_ROW.unpack_from(data, offset))
        if row.mark == ROW_MARK:
            rows.append(row)
            if row.flags & Flag.LAST_DEVICE:
                yield rows, offset + ROW_BYTES
                rows = []


def or_absent(value: float | None) -> float:
    return ABSENT if value is None else value


def or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def outlasts_warmup(after_s: float, warmup_s: float) -> bool:
    """Whether the mean utilisation can do without the warm-up. A moment after it says nothing about the call."""
    return after_s >= min(warmup_s, 0.999)


def energy_method(covered_s: float, integrated_s: float) -> str:
    if covered_s <= 0:
        return "unavailable"
    if integrated_s <= 0:
        return "counter"
    return "integrated" if integrated_s >= 0.99 * covered_s else "mixed"
