"""How long the dashboard takes to refresh a running job that is a day old, on eight GPUs sampled every second.

The recording is made up. Each refresh asks the real server's application for a frame after another second has been
recorded: it reads, analyses, draws and serialises. The browser's share is not included.

    python benchmarks/dashboard_refresh.py
"""

import argparse
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.recording import events, samples
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.views.dashboard import JobCatalog
from itwin_profile.views.dashboard_server import make_app

LIMIT_S = 0.3
_ROW = np.dtype([(name, f"<{code}") for name, code in samples.COLUMN_CODES.items()])


def made_up_rows(first_s: int, last_s: int) -> bytes:
    seconds = np.arange(first_s, last_s + 1)
    rows = np.full(len(seconds), np.array(tuple(samples.Row(0.0, flags=samples.Flag.LAST_DEVICE, device=0)), _ROW))
    rows["elapsed_s"], rows["duration_s"], rows["covered_s"] = seconds, 1, 1
    rows["energy_J"] = 300 * seconds - 5000 * np.cos(seconds / 50) + 5000
    rows["power_W"] = rows["sensor_power_W"] = 300 + 100 * np.sin(seconds / 50)
    rows["utilization_percent"], rows["memory_used_MiB"] = rows["power_W"] / 4.2, 40_000
    rows["phase"] = seconds % 600 > 540
    return rows.tobytes()


def start_rank(job: Path, rank: Rank, age_s: int) -> StreamFiles:
    files = StreamFiles(rank_folder(job, rank.global_rank), "call")
    files.folder.mkdir(parents=True)
    host = f"not-{socket.gethostname()}"  # A job on another machine is running for as long as its files grow.
    start = events.Start("measurement", JobIdentity(job.name), rank, time.time() - age_s, host, os.getpid(), "ddp")
    device = {"uuid": f"GPU-{rank.global_rank}", "name": "Simulated GPU", "sensor_uuid": None, "shared": None}
    recorded = [start.to_event(), {"event": "device", "number": 0, "index": rank.local_rank, **device}]
    recorded += [{"event": "phase", "number": n, "path": path} for n, path in enumerate(["epoch", "epoch/validation"])]
    for number in range(age_s // 600):
        recorded.append({"event": "epoch", "number": number, "start_s": 600 * number, "seconds": 600})
    files.events.write_bytes(b"".join(map(events.encode, recorded)))
    files.samples.write_bytes(samples.HEADER + made_up_rows(1, age_s))
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--hours", type=float, default=24)
    parser.add_argument("--refreshes", type=int, default=320, help="enough to include the periodic, slowest ones")
    options = parser.parse_args()

    age_s = round(3600 * options.hours)
    with tempfile.TemporaryDirectory() as savedir:
        job = Path(savedir, "day-old")
        ranks = [start_rank(job, Rank(rank, rank, options.gpus), age_s) for rank in range(options.gpus)]
        app, times_s = make_app(JobCatalog(job)).test_client(), []
        for second in range(age_s + 1, age_s + 2 + options.refreshes):
            for files in ranks:
                with files.samples.open("ab") as file:
                    file.write(made_up_rows(second, second))
            began = time.perf_counter()
            frame = app.get("/frame").json
            times_s.append(time.perf_counter() - began)
            assert frame["figures"]["lines"] and frame["figures"]["timeline"]
    first_s, *later_s = times_s
    print(f"{options.gpus} GPUs, {options.hours:g} h, {age_s * options.gpus:,} rows (made up)")
    print(f"first load {first_s:.2f} s")
    print(f"refresh    {statistics.median(later_s):.3f} s at the median, {max(later_s):.3f} s at worst")
    return int(max(later_s) >= LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
