"""Jobs on a `dask scheduler` and two `dask worker` programs of one thread each, which all these tests share.

Whatever runs on a worker is defined inside its test, so that it travels by value.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import dask
import dask.array as da
import distributed
import lightning
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from itwin_profile.analysis.summary import summarize
from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.integrations.dask import (
    DaskClusterEnvironment,
    NeuralNetClassifier,
    RankError,
    TorchDataLoader,
    WorkerLostError,
    report_progress,
    run_dask_clustered,
)
from itwin_profile.loggers import MLFlowLogger
from itwin_profile.recording.reader import open_recording
from tests.support.lab import Lab, nvidia_uuid
from tests.support.programs import free_port
from tests.support.trackers import Tracker
from tests.support.waiting import wait_until

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
GPU_OF_RANK = [2, 1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Each worker has a folder of its own, a fixed port, and a list of GPUs rotated as dask-cuda does it."""
    lab = Lab(tmp_path_factory.mktemp("cluster"), tmp_path_factory.getbasetemp())
    lab.boards = lab.gpus(3, watts=[500, 1, 1])
    lab.address = f"tcp://127.0.0.1:{free_port()}"
    program = [sys.executable, "-m", "dask"]
    loopback = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    try:
        lab.spawn(*program, "scheduler", "--host", lab.address, *loopback)
        for name, visible in (("a", "2,1"), ("b", "1,2")):
            (lab.folder / name).mkdir()
            worker = ["worker", lab.address, "--host", "127.0.0.1", "--worker-port", free_port(), "--name", name]
            options = ["--nthreads", 1, "--memory-limit", 0, "--local-directory", ".", *loopback]
            lab.spawn("env", f"--chdir={name}", *program, *worker, *options, CUDA_VISIBLE_DEVICES=visible)
        yield lab
    finally:
        lab.close()


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with distributed.Client(cluster.address, timeout=90) as client:
        client.wait_for_workers(2, timeout=90)
        yield client


def worker_pids(client):
    return sorted(client.run(os.getpid).values())


def assert_next_job_works(client):
    def add_up_ranks(meta):
        torch.distributed.init_process_group(meta.backend)
        total = torch.tensor(meta.rank + 1)
        torch.distributed.all_reduce(total)
        return int(total)

    client.wait_for_workers(2, timeout=90)
    assert run_dask_clustered(add_up_ranks) == [3, 3]


def test_each_worker_runs_one_rank_on_its_own_gpu_and_is_left_as_it_was(client, capsys):
    def describe(greeting, number, meta):
        print(greeting)
        report_progress(epoch=meta.rank)
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        worker = distributed.get_worker().name, multiprocessing.current_process().daemon
        return meta, [os.environ[name] for name in names], worker, number

    def state():
        return dict(os.environ).keys() & {"RANK", "MASTER_PORT"}, type(sys.stdout).__name__

    before, reports = client.run(state), []
    results = run_dask_clustered(
        describe, greeting="hello", number=client.scatter(7), on_progress=lambda *report: reports.append(report)
    )
    for rank, (meta, variables, worker, number) in enumerate(results):
        assert (meta.rank, meta.local_rank, meta.world_size, meta.device) == (rank, rank, 2, "cpu")
        assert variables == [str(rank), str(rank), "2", "127.0.0.1", str(meta.master_port)]
        assert (worker, number) == (("ab"[rank], True), 7)
    assert sorted(reports) == [(0, {"epoch": 0}), (1, {"epoch": 1})]
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] hello", "[rank 1] hello"]
    assert {gpu.uuid: gpu.ranks for gpu in results.summary.gpus} == {nvidia_uuid(2): [0], nvidia_uuid(1): [1]}
    assert results.summary.complete
    assert client.run(state) == before


def test_recordings_come_back_from_workers_that_share_no_disk(client, cluster):
    results = run_dask_clustered(os.getpid, monitor={"savedir": "/proc/self/cwd/own"})  # Another folder for each.
    assert sorted(results) == worker_pids(client)
    assert [path.name for path in (cluster.folder / "b/itwin-profile").glob("*/rank-*")] == ["rank-00001"]
    assert summarize(open_recording("own")).gpu_energy_J == results.summary.gpu_energy_J
    assert [rank.rank for rank in results.summary.ranks] == [0, 1]


def test_classifier_learns_digits_twice_in_a_row_and_mlflow_has_the_true_energy(client, cluster, tmp_path, empty_store):
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.LazyLinear(64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

        def forward(self, rows):
            return self.layers(rows)

        def training_step(self, batch, batch_idx):
            time.sleep(0.02)
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

        def board(self):
            return __import__("simgpu").boards()[GPU_OF_RANK[self.global_rank]]

        def on_train_start(self):
            self.board().load(watts=300 + 200 * self.global_rank, util=90)

        def on_train_end(self):
            self.board().load(watts=1)
            torch.save(self.state_dict(), tmp_path / f"weights-{self.global_rank}.pt")
            time.sleep(0.3)

    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, np.char.add("digit ", y.astype(str)), random_state=0)
    X, y = da.from_array(X, chunks=((1000, 7, 340), 32)).persist(), da.from_array(y, chunks=500)
    uri = f"sqlite:///{shutil.copy(empty_store, tmp_path / 'mlflow.db')}"
    classifier = NeuralNetClassifier(Net(), max_iter=8, random_state=0, client=client)
    for experiment in ("first", "second"):
        logger = MLFlowLogger(tracking_uri=uri, experiment_name=experiment)
        classifier = clone(classifier).set_params(monitor={"logger": logger, "warmup_time": 0})
        start = time.monotonic()
        classifier.fit(X, y)
        true_J = sum(board.joules_at(time.monotonic()) - board.joules_at(start) for board in cluster.boards[1:])
        true_J -= 2 * (time.monotonic() - start - classifier.summary_.duration_s)  # idle, outside the job

        accuracy, energy_J = classifier.score(X_test, y_test), classifier.summary_.gpu_energy_J
        print(f"accuracy {accuracy:.1%}; {energy_J:.0f} J of a true {true_J:.0f} J (simulated driver)")
        assert accuracy >= 0.9
        for rank in range(2):
            torch.testing.assert_close(
                torch.load(f"weights-{rank}.pt"), classifier.module_.state_dict(), rtol=0, atol=0
            )
        tracker = Tracker(uri, experiment)
        assert [run.data.tags["gpu_uuid"] for run in tracker.workers()] == list(map(nvidia_uuid, GPU_OF_RANK))
        assert {run.info.status for run in tracker.runs()} == {"FINISHED"}
        assert tracker.job().data.metrics["job_gpu_energy_J"] == pytest.approx(true_J, rel=0.02)
        assert energy_J == pytest.approx(true_J, rel=0.02)
        assert (len(classifier.summary_.epochs), classifier.summary_.samples) == (8, 8 * 2 * 674)
    lazy = classifier.predict(da.from_array(X_test, chunks=(100, 16)))
    assert np.array_equal(lazy.compute(), classifier.predict(X_test))


def test_ranks_compute_only_their_own_chunks_and_take_equally_many_steps(client, tmp_path):
    def chunk(first, count):
        (tmp_path / f"chunk-{first}-{distributed.get_worker().name}-{time.time_ns()}").touch()  # fails off a worker
        return np.arange(first, first + count, dtype=float)

    def read(data):
        return [batch.tolist() for (batch,) in data.train_dataloader()]

    pieces = [(0, 4), (4, 1), (5, 5)]
    rows = da.concatenate([da.from_delayed(dask.delayed(chunk)(*each), each[1:], float) for each in pieces])
    batches = run_dask_clustered(read, data=TorchDataLoader(rows, batch_size=2, shuffle=False))
    assert batches == [[[0, 1], [2, 3], [4]], [[5, 6], [7, 8], [9]]]
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("chunk-*")) == ["0", "4", "5"]


@pytest.mark.parametrize("layout", [None, {"devices": 1, "num_nodes": 2}, {"devices": 2}], ids=str)
def test_a_trainer_downloads_once_per_node_and_loads_on_each_rank(client, tmp_path, layout):
    class Numbers(torch.utils.data.Dataset):
        def download(self):
            time.sleep(0.3)
            with open(tmp_path / "numbers", "a") as file:
                print(*range(8), file=file)

        def load(self):
            self.numbers = [float(each) for each in (tmp_path / "numbers").read_text().split()]

        def __len__(self):
            return len(self.numbers)

        def __getitem__(self, index):
            return torch.tensor([self.numbers[index]])

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), {"train": [], "val": []}

        def training_step(self, batch, batch_idx):
            self.seen["train"] += batch.flatten().tolist()
            return self.layer(batch).sum()

        def validation_step(self, batch, batch_idx):
            self.seen["val"] += batch[0].tolist()
            self.log("val", batch[0].mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(data):
        environment, model = DaskClusterEnvironment(), Model()
        own = {"strategy": "ddp", "plugins": [environment], **layout} if layout else environment.trainer_arguments()
        lightning.Trainer(max_epochs=1, num_sanity_val_steps=0, **own, **QUIET).fit(model, data)
        return model.seen, model.layer.weight.item()

    data = TorchDataLoader(Numbers(), val=da.arange(5.0, chunks=((4, 1),)), batch_size=2)
    (first, first_weight), (second, second_weight) = run_dask_clustered(fit, data=data)
    assert sorted(first["train"] + second["train"]) == list(range(8))
    assert (first["val"], second["val"]) == ([0, 1, 2], [2, 3, 4])
    assert first_weight == second_weight


@pytest.mark.parametrize(("peer", "failing_rank"), [("meeting", 0), ("meeting", 1), ("reducing", 1), ("looping", 0)])
def test_one_ranks_error_reaches_the_caller_and_frees_its_peer(client, peer, failing_rank):
    def work(meta):
        if peer == "reducing":
            torch.distributed.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        if meta.rank == failing_rank:
            time.sleep(1)
            raise KeyError("no such column")
        if peer == "meeting":
            torch.distributed.init_process_group("gloo")
        while peer == "looping":
            time.sleep(0.01)
        model(torch.ones(1)).backward()

    pids = worker_pids(client)
    with pytest.raises(KeyError, match="no such column") as caught:
        run_dask_clustered(work, stop_timeout=120)
    assert f"rank {failing_rank} on tcp://" in str(caught.value.__cause__)
    assert "in work" in str(caught.value.__cause__)
    summary = summarize(open_recording("itwin-profile"))
    assert (summary.failed, summary.complete, len(summary.gpus)) == (True, True, 2)
    assert_next_job_works(client)
    assert worker_pids(client) == pids


def test_what_cannot_travel_back_is_an_error_that_says_so(client):
    def exits():
        sys.exit(3)

    def returns_a_generator():
        return (each for each in "ab")

    with pytest.raises(RankError, match="SystemExit: 3"):
        run_dask_clustered(exits, workers=["b"])
    with pytest.raises(TypeError, match="what func returned cannot be pickled"):
        run_dask_clustered(returns_a_generator, workers=["a"])


def test_an_interrupt_stops_the_ranks_and_a_busy_worker_refuses_a_second_job(client):
    def spin():
        report_progress(started=True)
        while True:
            time.sleep(0.01)

    def on_progress(rank, values):
        with pytest.raises(ProfileError, match="runs a rank of another job"):
            run_dask_clustered(os.getpid, monitor={"savedir": "second"})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_dask_clustered(spin, on_progress=on_progress)
    assert summarize(open_recording("itwin-profile")).complete
    assert_next_job_works(client)


def test_ranks_stop_when_their_caller_is_killed(client, cluster):
    caller = cluster.start_program("dask/spinning_caller.py", cluster.address)
    caller.wait_to_be_told("r0"), caller.wait_to_be_told("r1")
    caller.popen.kill()
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()), "idle workers")
    assert summarize(open_recording(cluster.folder / "orphan")).complete
    assert_next_job_works(client)


def test_bad_input_is_refused_before_anything_runs(client):
    with pytest.raises(ConfigError, match=r"fewer training rows \(1\) than workers \(2\)"):
        NeuralNetClassifier(torch.nn.Linear(3, 2)).fit(da.ones((1, 3)), [0])
    with pytest.raises(ConfigError, match="no worker 'c'"):
        run_dask_clustered(os.getpid, workers=["c"])
    with pytest.raises(ConfigError, match="cannot be pickled"):
        run_dask_clustered(lambda rows: None, rows=(each for each in "ab"))
    assert not list(Path().glob("itwin-profile/*"))


def test_killing_a_worker_in_mid_fit_is_an_error_and_its_rank_is_not_run_again(client, tmp_path):
    class Fatal(lightning.Callback):
        def on_train_start(self, trainer, module):
            with open(tmp_path / "starts", "a") as file:
                print(trainer.global_rank, file=file)

        def on_train_epoch_end(self, trainer, module):
            time.sleep(0.5)
            if trainer.current_epoch == 2 and trainer.global_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    options = {"monitor": {"probing_interval": 0.2}, "trainer_arguments": {"callbacks": [Fatal()]}}
    with pytest.raises(WorkerLostError, match="rank 1 on tcp://"):
        NeuralNetClassifier(torch.nn.Linear(3, 2), **options).fit(np.ones((8, 3)), [0, 1] * 4)
    wait_until(lambda: not summarize(open_recording("itwin-profile")).running, "the dead rank's sampler to end")
    assert [len(stream.rows()) > 0 for stream in open_recording("itwin-profile").calls] == [True, True]
    assert_next_job_works(client)
    assert sorted((tmp_path / "starts").read_text().split()) == ["0", "1"]


def test_a_rank_that_cannot_be_interrupted_costs_its_worker_a_restart(client, capsys):
    def work(meta):
        time.sleep(1000 if meta.rank else 1)
        raise ValueError("bad batch")

    pids = worker_pids(client)
    with pytest.raises(ValueError, match="bad batch"):
        run_dask_clustered(work, stop_timeout=1)
    assert "did not stop, so its worker was restarted" in capsys.readouterr().err
    assert summarize(open_recording("itwin-profile")).complete
    assert_next_job_works(client)
    assert len(set(pids) & set(worker_pids(client))) == 1
