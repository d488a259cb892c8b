"""COUNT short calls, all in one job or with `apart` each on a run of its own: many_calls.py COUNT [apart]"""

import os
import sys
import time

from scripted import tell

from itwin_profile import GPUMonitor
from itwin_profile.loggers import MLFlowLogger

job_id, energies_J = None if "apart" in sys.argv else "many", []
for _ in range(int(sys.argv[1])):
    with GPUMonitor(MLFlowLogger(experiment_name=os.environ["EXPERIMENT"]), job_id=job_id) as monitor:
        time.sleep(0.4)
    energies_J.append(monitor.summary.gpu_energy_J)
tell(energies_J=energies_J)
