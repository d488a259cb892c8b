"""What is settled before any rank runs: arguments, seats and shares."""

import functools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.integrations import dask as integration
from itwin_profile.integrations.dask import run_dask_clustered
from itwin_profile.integrations.dask.arrays import share_of
from itwin_profile.integrations.dask.placement import WorkerFacts, assign_ranks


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
    seats = assign_ranks([WorkerFacts(*worker, store_port=1) for worker in workers])
    assert [(seat.info.device, seat.info.backend) for seat in seats] == [(device, backend) for device in devices]


def test_nodes_may_have_different_numbers_of_workers():
    seats = assign_ranks([WorkerFacts(host, None, 0, 1) for host in "aab"])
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


def test_the_environment_is_for_ranks_only():
    assert not integration.DaskClusterEnvironment.detect()
    with pytest.raises(ProfileError, match="only inside a function that run_dask_clustered runs"):
        integration.DaskClusterEnvironment()
