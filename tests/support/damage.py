"""Damages a recording as disks, editors and other programs do, and reads it in every way."""

import json
import random
import struct

from itwin_profile.analysis.comparison import compare, failed_gates
from itwin_profile.analysis.live import LiveJob
from itwin_profile.analysis.summary import summarize_calls
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.delivery.finalize import recorded_target
from itwin_profile.delivery.series import offset_on_disk
from itwin_profile.recording.reader import open_recording
from itwin_profile.timeline.calls import load_calls
from itwin_profile.timeline.curves import job_curves, launches
from itwin_profile.views import tables

_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    10**9,
    10**30,
    -1e300,
    1e-300,
    float("inf"),
    float("nan"),
    "",
    "x",
    [],
    [1],
    {},
    {"a": 1},
]
_FLOATS = [float("inf"), float("nan"), -1.0, 0.0, 1e-30, 1e7, 1e30]


def damage(job, seed):
    """One to three faults in the job's files."""
    draw = random.Random(seed)
    for _ in range(draw.randint(1, 3)):
        path = draw.choice(sorted(job.glob("rank-*/*.*[ln]")))
        data = bytearray(path.read_bytes())
        kind, at = draw.random(), draw.randrange(len(data) + 1)
        if kind < 0.03:
            path.unlink()
            continue
        if kind < 0.1:
            del data[at:]
        elif kind < 0.2:
            data[at : at + 300] = bytes(len(data[at : at + 300]))
        elif kind < 0.3:
            data[at : at + 4] = draw.randbytes(draw.choice([1, 4, 9]))
        elif path.suffix == ".bin":
            at = data.find(b"\n") + 1 + 4 * draw.randrange(len(data) // 4 + 1)
            value = struct.pack(draw.choice(["<f", "<d"]), draw.choice(_FLOATS))
            data[at : at + len(value)] = value
        else:
            data = _change_a_value(data, draw, is_last=".profile" in path.name)
        path.write_bytes(data)


def _change_a_value(data, draw, is_last):
    lines = data.splitlines() or [b""]
    number = len(lines) - 1 if is_last else draw.randrange(len(lines))
    try:
        event = json.loads(lines[number])
    except ValueError:
        return data
    parent = event
    while isinstance(parent, dict | list) and parent:
        key = draw.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if isinstance(parent[key], dict | list) and parent[key] and draw.random() < 0.85:
            parent = parent[key]
            continue
        if draw.random() < 0.2:
            del parent[key]
        else:
            parent[key] = draw.choice(_VALUES)
        break
    lines[number] = json.dumps(event, separators=(",", ":")).encode()
    return b"\n".join([*lines, b""])


def read_in_every_way(job):
    """Returns the summary, and whether it passes a gate against itself."""
    recording = open_recording(job)
    calls = load_calls(recording)
    summary = summarize_calls(recording.job_id, calls)
    json.dumps(summary.to_dict(), allow_nan=False)
    for table in (tables.totals, tables.gpu_table, tables.cause_table, tables.phase_table, tables.epoch_table):
        table(summary)
    for launch in launches(calls):
        job_curves(launch, 1.0, 2.0)
    recorded_target(recording.streams)
    for stream in recording.streams:
        offset = offset_on_disk(stream.files, stream.start)
        for batch, _ in RecordingCursor.of_stream(stream).batches(has_ended=True):
            offset.after([offset.apply(entry) for entry in batch])
    LiveJob(job).refresh()
    return summary, not failed_gates(compare([("a", summary), ("b", summary)]), 5, None)
