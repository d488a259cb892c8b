"""What the classifier refuses, and the data module."""

import functools

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.preprocessing import StandardScaler
from torch import nn

from itwin_profile.errors import ConfigError
from itwin_profile.integrations.dask import NeuralNetClassifier, TorchDataLoader, inputs

IRIS = load_iris()
X, NAMES = StandardScaler().fit_transform(IRIS.data), IRIS.target_names[IRIS.target]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier(model=None, **parameters):
    defaults = {"max_iter": 10, "lr": 0.1, "random_state": 0}
    return NeuralNetClassifier(model or functools.partial(nn.Linear, 4, 3), **{**defaults, **parameters})


@pytest.mark.parametrize(
    ("parameters", "features", "labels", "message"),
    [
        ({}, X, NAMES[1:], "different numbers of rows: 150 and 149"),
        ({}, da.from_array(X)[da.arange(150) < 9], NAMES, "different numbers of rows: 9 and 150"),
        ({}, X[:0], NAMES[:0], "X is empty"),
        ({}, X[:, 0], NAMES, "a row for each sample"),
        ({}, X * np.nan, NAMES, "NaN or infinity"),
        ({}, X.astype(str), NAMES, "must hold numbers"),
        ({}, X, X[:, 0], "continuous or missing"),
        ({}, X, [None, *NAMES[1:]], "missing labels"),
        ({}, X, X, "one label for each row"),
        ({}, X, np.zeros(150), "at least two classes"),
        ({}, X[:, :3], NAMES, "does not take rows of X"),
        ({"model": nn.Linear(4, 2)}, X, NAMES, "3 classes and the model must return a logit for each"),
        ({"model": "resnet"}, X, NAMES, "model must be a torch.nn.Module"),
        ({"max_iter": 0}, X, NAMES, "max_iter must be a positive integer"),
        ({"batch_size": 1.5}, X, NAMES, "batch_size must be a positive integer"),
        ({"lr": -1}, X, NAMES, "lr must be a positive number"),
        ({"criterion": nn.NLLLoss}, X, NAMES, "criterion must be a loss"),
        ({"client": "tcp://scheduler"}, X, NAMES, "client must be a distributed.Client"),
        ({"trainer_arguments": {"devices": 2}}, X, NAMES, "cannot set devices"),
        ({"monitor": {"warmup": 0}}, X, NAMES, "Did you mean 'warmup_time'"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, parameters, features, labels, message):
    with pytest.raises(ConfigError, match=message):
        classifier(**parameters).fit(features, labels)
    assert not list(tmp_path.iterdir())


def test_loader_shuffles_training_rows_anew_each_epoch_and_keeps_columns_together():
    data = TorchDataLoader((da.arange(20.0, chunks=7), np.arange(20)), test=np.arange(3)[::-1], batch_size=20)
    loader, orders = data.train_dataloader(), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        ((values, labels),) = loader
        assert (values.dtype, labels.dtype, values.tolist()) == (torch.float32, torch.int64, labels.tolist())
        orders.append(labels.tolist())
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(20))
    assert [batch.tolist() for (batch,) in data.test_dataloader()] == [[2, 1, 0]]


def test_loader_calls_the_hooks_of_a_split_dataset_once():
    calls = []

    class Remote(torch.utils.data.TensorDataset):
        def download(self):
            calls.append("download")

        def load(self):
            calls.append("load")

    data = TorchDataLoader(*torch.utils.data.random_split(Remote(torch.arange(4)), [3, 1]))
    for stage in ("fit", "test"):
        data.prepare_data()
        data.setup(stage)
    assert calls == ["download", "load"]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ((X, X[1:]), "different numbers of rows"),
        (X[:0], "are empty"),
        ((X, NAMES), "hold numbers"),
        ("a.csv", "not str"),
    ],
)
def test_loader_refuses_bad_data(train, message):
    with pytest.raises(ConfigError, match=message):
        TorchDataLoader(train)


def test_the_scheduler_imports_nothing_of_ours_to_encode_the_labels():
    classes, codes = inputs.encode(da.from_array(np.array(["b", "a", "c", "a"]), chunks=2))
    assert (list(classes), list(codes.compute())) == (["a", "b", "c"], [1, 0, 2, 0])
    assert b"itwin_profile" not in cloudpickle.dumps(dict(codes.dask))
