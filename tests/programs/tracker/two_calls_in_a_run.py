"""Measures twice inside an MLflow run of its own."""

import time

import mlflow
from scripted import tell

from itwin_profile import GPUMonitor

with mlflow.start_run() as run:
    energies = []
    for _ in range(2):
        with GPUMonitor() as monitor:
            time.sleep(2)
        energies.append(monitor.summary.gpu_energy_J)
    now = mlflow.get_run(run.info.run_id)
    tell(energies=energies, status=now.info.status, at_return=now.data.metrics["gpu_energy_J"])
