"""What is settled before any rank runs: arguments, seats, shares and where the measurements go."""

import functools
import os

import pytest
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.integrations import dask as integration
from itwin_profile.integrations.dask import run_dask_clustered
from itwin_profile.integrations.dask.arrays import share_of
from itwin_profile.integrations.dask.placement import WorkerFacts, assign_seats

LOOPBACK = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("workers", "devices", "backend"),
    [
        ([("a", None, 2), ("a", None, 2), ("b", None, 2)], ["cuda:0", "cuda:1", "cuda:0"], "nccl"),
        ([("a", "0,1", 2), ("a", "1,0", 2)], ["cuda:0", "cuda:0"], "nccl"),
        ([("a", "3", 1), ("a", "5", 1)], ["cuda:0", "cuda:0"], "nccl"),
        ([("a", None, 1), ("a", None, 1)], ["cuda:0", "cuda:0"], "gloo"),
        ([("a", "0", 1), ("a", "", 0)], ["cuda:0", "cpu"], "gloo"),
    ],
    ids=["all visible", "rotated", "one each", "one shared", "one without"],
)
def test_each_rank_gets_its_workers_gpu_and_a_backend_that_can_join_them(workers, devices, backend):
    seats = assign_seats([WorkerFacts(*worker, store_port=1) for worker in workers])
    assert [(seat.info.device, seat.info.backend) for seat in seats] == [(device, backend) for device in devices]


def test_nodes_may_have_different_numbers_of_workers():
    seats = assign_seats([WorkerFacts(host, None, 0, 1) for host in "aab"])
    places = [(seat.info.node_rank, seat.info.local_rank, seat.info.local_world_size) for seat in seats]
    assert places == [(0, 0, 2), (0, 1, 2), (1, 0, 1)]
    assert {(seat.info.master_addr, seat.measured_rank().multi_node) for seat in seats} == {("a", True)}


@given(st.integers(1, 200), st.integers(1, 40))
def test_shares_are_equally_long_and_leave_no_row_out(rows, ranks):
    shares = [range(rows)[share_of(rows, rank, ranks)] for rank in range(ranks)]
    assert len(set(map(len, shares))) == 1
    assert {row for share in shares for row in share} == set(range(rows))
    assert sum(map(len, shares)) < rows + ranks


@pytest.mark.parametrize(
    ("func", "arguments", "message"),
    [
        (os.getpid, {}, "there is no Dask client"),
        ("train", {}, "func must be an ordinary function"),
        (lambda epochs: None, {}, "missing a required argument: 'epochs'"),
        (lambda epochs: None, {"probing_interval": 1}, "write monitor={'probing_interval'"),
        (lambda workers=1: None, {"workers": ["a"]}, "bind func's with functools.partial"),
        (functools.partial(lambda workers: None, workers=4), {"workers": ["a"]}, "there is no Dask client"),
        (lambda meta: None, {"meta": 1}, "meta= is filled in"),
        (os.getpid, {"stop_timeout": 0}, "stop_timeout must be a positive number"),
        (os.getpid, {"on_progress": True}, "on_progress must be a function"),
    ],
)
def test_wrong_calls_are_refused(func, arguments, message):
    with pytest.raises(ConfigError, match=message):
        run_dask_clustered(func, **arguments)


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


def test_the_callers_active_run_is_the_job_run_of_each_launch(lab, store):
    lab.gpus(watts=[200])
    told = lab.run(f"""
        import time, mlflow
        from distributed import Client, LocalCluster
        from itwin_profile.integrations.dask import run_dask_clustered
        from scripted import tell

        with LocalCluster(n_workers=1, processes=False, **{LOOPBACK}) as cluster, Client(cluster):
            with mlflow.start_run(run_name="mine"):
                launches = [run_dask_clustered(lambda: time.sleep(1)) for _ in range(2)]
        tell(joules=[results.summary.gpu_energy_J for results in launches])
    """).told
    assert [run.info.run_name for run in (store.job(), *store.workers())] == ["mine", "worker_0"]
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(sum(told["joules"]), rel=0.001)


def test_the_environment_is_for_ranks_only():
    assert not integration.DaskClusterEnvironment.detect()
    with pytest.raises(ProfileError, match="only inside a function that run_dask_clustered runs"):
        integration.DaskClusterEnvironment()


def test_a_missing_dependency_names_the_extra(lab):
    source = "import sys; sys.modules['distributed'] = None\nfrom itwin_profile.integrations.dask import JobResults"
    assert "itwin-profile[dask]" in lab.run(source, exit_code=1).stderr
