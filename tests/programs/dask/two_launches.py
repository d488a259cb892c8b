"""Launches twice inside an MLflow run of its own."""

import time

import mlflow
from distributed import Client, LocalCluster
from scripted import tell

from itwin_profile.integrations.dask import run_dask_clustered

loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with (
    LocalCluster(n_workers=1, processes=False, **loopback) as cluster,
    Client(cluster),
    mlflow.start_run(run_name="mine"),
):
    launches = [run_dask_clustered(lambda: time.sleep(1)) for _ in range(2)]
tell(joules=[results.summary.gpu_energy_J for results in launches])
