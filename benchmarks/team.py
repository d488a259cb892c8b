"""python -m benchmarks.team: the time and memory of `list`, on a real MLflow server and on large recordings."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bench import print_table
from itwin_profile.loggers.mlflow.client import connect
from tests.support.recordings import EPOCH_START, write_call
from tests.support.team import Team
from tests.support.trackers import MLflowServer

# A child inherits its parent's peak of memory, so it reads its own as it exits.
_LIST = """import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
from itwin_profile.cli import main
main()"""


def measure(*arguments):
    began = time.monotonic()
    command = [sys.executable, "-c", _LIST, "list", "--json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, check=True)
    seconds, peak_MB = time.monotonic() - began, int(done.stderr.split()[-1]) / 1000
    return json.loads(done.stdout)["total"], [f"{seconds:.1f} s", f"{peak_MB:.0f} MB"]


def main():
    os.environ["MLFLOW_DISABLE_TELEMETRY"], rows = "true", []
    with tempfile.TemporaryDirectory() as root:
        for jobs in (2000, 20_000):
            connect(f"sqlite:///{(store := Path(root, f'{jobs}.db'))}")
            team, server = Team(store, jobs), MLflowServer(store).start()
            try:
                connect(server.uri).experiment_names()  # The server opens its store at the first request.
                total, figures = measure("--tracking-uri", server.uri)
            finally:
                server.stop()
            assert (total["jobs"], round(total["gpu_hours"], 3)) == (jobs, round(team.totals["gpu_hours"], 3))
            rows.append([f"{jobs:,} jobs in a server", *figures])
        for job in range(20):
            for rank in range(8):
                options = {"seconds": 86_400, "start": EPOCH_START + 90_000 * job, "rank": rank, "world_size": 8}
                write_call(Path(root, "savedir", f"job-{job}"), **options)
            if job in (1, 19):
                rows.append([f"{job + 1} recordings of 8 GPU-days", *measure(Path(root, "savedir"))[1]])
    print_table(["list --json of", "Time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
