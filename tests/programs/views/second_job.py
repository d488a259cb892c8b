"""A second of simulated readings, as the job `second`."""

import time

from itwin_profile import GPUMonitor

with GPUMonitor(backend="simulated", job_id="second", probing_interval=0.2):
    time.sleep(1)
