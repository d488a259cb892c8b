"""Starts ranks that never end, and tells when each runs: spinning_caller.py SCHEDULER"""

import sys
import time

from distributed import Client
from scripted import tell

from itwin_profile.integrations.dask import report_progress, run_dask_clustered


def spin():
    report_progress()
    while True:
        time.sleep(0.01)


client = Client(sys.argv[1])
run_dask_clustered(spin, monitor={"savedir": "orphan"}, on_progress=lambda rank, _: tell(**{f"r{rank}": 1}))
