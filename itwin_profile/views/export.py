"""A job as one tidy table: a row for each GPU and interval, with units in the column names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from itwin_profile.common.text import encodable, for_spreadsheet
from itwin_profile.errors import ConfigError, RecordingError, import_extra
from itwin_profile.recording.metrics import METRICS, PACE_KEYS, pace_values
from itwin_profile.recording.reader import Recording, Stream
from itwin_profile.recording.samples import NO_DEVICE, Flag
from itwin_profile.timeline.calls import load_call
from itwin_profile.timeline.stages import Stages
from itwin_profile.timeline.traces import Array, recorded_devices

FORMATS = ("csv", "parquet")
_TEXT_COLUMNS = ("job_id", "host", "gpu_uuid", "gpu_name", "phase")
_NUMBERS = {
    "elapsed_s": "elapsed_s",
    "duration_s": "interval_s",
    **{metric.column: metric.key for metric in METRICS if metric.key},
}


def export(recording: Recording, path: Path, file_format: str) -> int:
    """Write the table a call at a time, and return the number of rows."""
    if file_format not in FORMATS:
        raise ConfigError(f"cannot export as '{file_format}': name the file *.csv or *.parquet, or give --format")
    if not recording.calls:
        raise RecordingError(f"{recording.folder} has no measurements to export")
    module = import_extra(f"pyarrow.{file_format}", "all")
    writer, rows = None, 0
    for table in _tables(recording, is_for_spreadsheet=file_format == "csv"):
        writer = writer or (module.CSVWriter if file_format == "csv" else module.ParquetWriter)(str(path), table.schema)
        writer.write_table(table)
        rows += len(table)
    assert writer is not None
    writer.close()
    return rows


def _tables(recording: Recording, is_for_spreadsheet: bool) -> Iterator[Any]:
    import pyarrow as pa

    as_text = for_spreadsheet if is_for_spreadsheet else encodable
    calls_by_rank: dict[int, int] = {}
    for stream in recording.calls:
        call = calls_by_rank[stream.global_rank] = calls_by_rank.get(stream.global_rank, -1) + 1
        columns = _columns(stream, call)
        for name in _TEXT_COLUMNS:
            plain = {text: text and as_text(text) for text in set(columns[name])}
            columns[name] = pa.array([plain[text] for text in columns[name]], pa.string())
        yield pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})


def _columns(stream: Stream, call: int) -> dict[str, Any]:
    import pyarrow as pa

    rows = stream.rows()
    devices = recorded_devices(stream, rows)
    rows = rows[np.isin(rows["device"], [*devices, NO_DEVICE])]
    phases = {event["number"]: event["path"] for event in stream.events("phase")}
    numbers, size = rows["device"].tolist(), len(rows)
    unix_ms = np.round((stream.start.unix_time + rows["elapsed_s"]) * 1e3).astype("int64")
    return {
        "job_id": [stream.start.job.job_id] * size,
        "rank": np.full(size, stream.global_rank),
        "call": np.full(size, call),
        "host": [stream.start.host] * size,
        "gpu_uuid": [devices.get(number, {}).get("uuid") for number in numbers],
        "gpu_name": [devices.get(number, {}).get("name") for number in numbers],
        "simulated": np.full(size, any(event["simulated"] for event in stream.events("backend"))),
        "time_utc": pa.array(unix_ms, pa.timestamp("ms")),
        "warmup": (rows["flags"] & int(Flag.WARMUP)) != 0,
        "phase": [phases.get(number) for number in rows["phase"].tolist()],
        **{name: np.round(rows[column].astype(float), 4) for column, name in _NUMBERS.items()},
        "gpu_throttled": np.sign(rows["throttle"]).astype(float),  # whether it was, and not why
        **_pace_columns(stream, rows),
    }


def _pace_columns(stream: Stream, rows: Array) -> dict[str, Array]:
    """Each row gets the pace of the stretch of steps in which its middle lies."""
    stretches = Stages(load_call(stream)).pace
    table = [[pace_values(*stretch).get(key, np.nan) for key in PACE_KEYS] for stretch in stretches]
    middles_s = rows["elapsed_s"] - rows["duration_s"] / 2
    which = np.searchsorted([end.at for _, end in stretches], middles_s)
    is_inside = middles_s >= np.array([*(start.at for start, _ in stretches), np.inf])[which]
    values = np.array([*table, [np.nan] * len(PACE_KEYS)])[np.where(is_inside, which, -1)]
    return dict(zip(PACE_KEYS, values.T, strict=True))
