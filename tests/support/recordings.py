"""Writes recordings of any shape without running a job."""

import os
import time

import numpy as np

from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.recording import events, samples
from itwin_profile.recording.layout import FORMAT_VERSION, StreamFiles, rank_folder
from itwin_profile.settings import Settings

EPOCH_START = 1_790_000_000.0


def write_call(
    job, rank=0, world_size=1, seconds=20, power_W=300.0, utilization=90.0, start=EPOCH_START, gpu=None,
    strategy="torch-ddp", profile=None, outcome="returned", extra_events=(), simulated=False, columns=None,
    age_s=0, subject=events.CALL, is_confirmed=False, pid=None, **settings,
):  # fmt: skip
    """One rank's call, at one sample a second. `power_W` and `utilization` are numbers or arrays.

    With the totals of a `profile`, it is of format 1.
    """
    files = StreamFiles(rank_folder(job, rank), f"call-{start:.0f}{pid or ''}")
    files.folder.mkdir(parents=True, exist_ok=True)
    checked = Settings.resolve({"warmup_time": 0, **settings})
    place = Rank(rank, rank % 8, world_size)
    head = events.Start(
        "measurement",
        JobIdentity(job.name),
        place,
        start,
        f"node-{rank // 8}",
        pid or 1000 + rank,
        strategy,
        checked,
        subject=subject,
        format=1 if profile else FORMAT_VERSION,
    )
    device = {
        "uuid": f"GPU-{rank if gpu is None else gpu:08x}",
        "name": "Made-up GPU",
        "sensor_uuid": None,
        "shared": None,
    }
    written = [
        head.to_event(),
        {"event": "backend", "name": "nvidia", "simulated": simulated},
        {"event": "device", "number": 0, "confirmed": is_confirmed, **device},
        *extra_events,
        *[{"event": "end", "outcome": outcome, "elapsed_s": seconds}] * bool(outcome),
    ]
    files.events.write_bytes(b"".join(map(events.encode, written)))
    rows = np.array(
        [tuple(samples.Row(0.0))] * 1, [(name, f"<{code}") for name, code in samples.COLUMN_CODES.items()]
    ).repeat(seconds)
    rows["elapsed_s"], rows["duration_s"], rows["covered_s"], rows["device"] = np.arange(1, seconds + 1), 1, 1, 0
    rows["power_W"] = rows["sensor_power_W"] = power_W
    rows["energy_J"], rows["utilization_percent"] = np.cumsum(rows["power_W"], dtype=float), utilization
    rows["memory_used_MiB"], rows["flags"] = 8000, samples.Flag.LAST_DEVICE
    rows["phase"] = 0 if any(event["event"] == "phase" for event in extra_events) else samples.NO_PHASE
    rows["flags"][-1] |= int(samples.Flag.FINAL) * bool(outcome)
    for name, values in (columns or {}).items():
        rows[name] = values
    files.samples.write_bytes(samples.HEADER + rows.tobytes())
    files.profile.write_bytes(events.encode({"event": "profile", "elapsed_s": seconds, **(profile or {})}))
    for path in (files.events, files.samples) if age_s else ():
        os.utime(path, (time.time() - age_s,) * 2)
    return files


def backdate(job_folder):
    """A killed job on another machine counts as live for a minute after its files last changed."""
    for path in job_folder.rglob("*"):
        os.utime(path, (0, 0))
