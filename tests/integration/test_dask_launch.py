"""Which clusters can run a job, and where the measurements go."""

import os

import pytest
from distributed import Client, LocalCluster

from itwin_profile.errors import ConfigError
from itwin_profile.integrations import dask as integration
from itwin_profile.integrations.dask import run_dask_clustered

LOOPBACK = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_cluster_needs_workers_with_a_process_each():
    with LocalCluster(n_workers=0, processes=False, **LOOPBACK) as cluster, Client(cluster) as client:
        with pytest.raises(ConfigError, match="has no workers"):
            run_dask_clustered(os.getpid)
        with pytest.raises(ConfigError, match="has no workers"):
            integration.NeuralNetClassifier(None).fit([[0], [1]], [0, 1])
        cluster.scale(2)
        client.wait_for_workers(2, timeout=90)
        with pytest.raises(ConfigError, match="use processes=True"):
            run_dask_clustered(os.getpid)
    with pytest.raises(ConfigError, match="client is closed"):
        run_dask_clustered(os.getpid, client)


@pytest.mark.long
def test_the_callers_active_run_is_the_job_run_of_each_launch(lab, store):
    lab.gpus(watts=[200])
    told = lab.run_program("dask/two_launches.py").told
    assert [run.info.run_name for run in (store.job(), *store.workers())] == ["mine", "worker_0"]
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(sum(told["joules"]), rel=0.001)


def test_a_missing_dependency_names_the_extra(lab):
    assert "itwin-profile[dask]" in lab.run_program("dask/without_distributed.py", exit_code=1).stderr
