"""The classifier without a cluster, and one whole job on a default `LocalCluster`."""

import functools
import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.integrations.dask import NeuralNetClassifier
from tests.support.lab import ROOT, nvidia_uuid

IRIS = load_iris()
X, NAMES = StandardScaler().fit_transform(IRIS.data), IRIS.target_names[IRIS.target]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier(model=None, **parameters):
    defaults = {"max_iter": 10, "lr": 0.1, "random_state": 0}
    return NeuralNetClassifier(model or functools.partial(nn.Linear, 4, 3), **{**defaults, **parameters})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return classifier(monitor={"savedir": tmp_path_factory.mktemp("fitted")}).fit(X, NAMES)


@pytest.mark.long
def test_the_example_learns_digits_on_a_default_local_cluster_and_logs_each_worker(lab, store):
    lab.gpus(3, watts=[200, 300, 700])
    result = lab.spawn("python", ROOT / "examples/dask_digits.py").finish()
    assert float(result.stdout.split("held-out accuracy: ")[1].split("%")[0]) >= 90
    assert "[rank 0] epoch 15/15: loss " in result.stdout
    assert [run.data.tags["gpu_uuid"] for run in store.workers()] == [nvidia_uuid(0), nvidia_uuid(1)]
    seconds = {gpu.uuid: gpu.duration_s for gpu in lab.summary().gpus}
    true_J = 200 * seconds[nvidia_uuid(0)] + 300 * seconds[nvidia_uuid(1)]
    assert store.job().data.metrics["job_gpu_energy_J"] == pytest.approx(true_J, rel=0.02)


def test_it_learns_string_labels_locally_and_is_measured(fitted):
    assert is_classifier(fitted)
    assert list(fitted.classes_) == ["setosa", "versicolor", "virginica"]
    assert fitted.score(X, NAMES) == np.mean(fitted.predict(X) == NAMES) > 0.9
    assert fitted.score(X, NAMES, sample_weight=NAMES == "setosa") == 1
    probabilities = fitted.predict_proba(X)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert np.array_equal(fitted.classes_[probabilities.argmax(axis=1)], fitted.predict(X))
    assert (fitted.n_iter_, fitted.n_features_in_) == (10, 4)
    assert fitted.history_[-1]["loss"] < fitted.history_[0]["loss"]
    assert (fitted.summary_.complete, fitted.summary_.samples) == (True, 1500)
    assert [(phase.name, phase.count) for phase in fitted.summary_.phases] == [("epoch", 10)]
    assert np.array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(X), probabilities)


def test_prediction_on_a_dask_array_is_lazy_even_with_unknown_chunks(fitted):
    def refuse(*arguments, **options):
        raise AssertionError("computed too early")

    rows = da.from_array(X, chunks=((100, 0, 50), 3))
    with dask.config.set(scheduler=refuse):
        labels, probabilities = fitted.predict(rows), fitted.predict_proba(rows)
        filtered = fitted.predict(rows[rows[:, 0] > 0])
    assert (labels.shape, probabilities.shape) == ((150,), (150, 3))
    assert np.array_equal(labels.compute(), fitted.predict(X))
    assert probabilities.compute() == pytest.approx(fitted.predict_proba(X), abs=1e-5)
    assert np.array_equal(filtered.compute(), fitted.predict(X[X[:, 0] > 0]))
    assert fitted.score(rows, NAMES) == fitted.score(X, da.from_array(NAMES, chunks=40)) == fitted.score(X, NAMES)


def test_a_seed_gives_the_same_model_from_numpy_dask_and_pandas(fitted):
    state = torch.random.get_rng_state()
    lazy = da.from_array(X, chunks=40), da.from_array(NAMES.astype(object), chunks=70)
    for data in (lazy, (pd.DataFrame(X), pd.Series(NAMES))):
        torch.testing.assert_close(clone(fitted).fit(*data).module_.state_dict(), fitted.module_.state_dict())
    assert torch.equal(torch.random.get_rng_state(), state)


def test_it_works_in_a_pipeline_under_cross_validation_and_leaves_the_given_model_alone():
    model = nn.Linear(4, 3)
    weights = model.weight.clone()
    pipeline = make_pipeline(StandardScaler(), classifier(model))
    assert cross_val_score(pipeline, IRIS.data, NAMES, cv=2, error_score="raise").min() > 0.8
    assert pipeline.fit(IRIS.data, NAMES).score(IRIS.data, NAMES) > 0.9
    assert torch.equal(model.weight, weights)


def test_one_logit_batch_norm_and_embeddings():
    model = nn.Sequential(nn.Embedding(2, 4), nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 1))
    tokens = (np.arange(33) % 2).reshape(-1, 1)  # one row more than a batch
    trained = classifier(model, max_iter=30).fit(tokens, tokens[:, 0] == 1)
    assert trained.predict([[1], [0]]).tolist() == [True, False]


def test_a_callback_can_stop_training_early():
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, module: setattr(trainer, "should_stop", True))
    assert classifier(trainer_arguments={"callbacks": stop}).fit(X, NAMES).n_iter_ == 1


def test_nan_that_only_training_can_see_is_an_error():
    with pytest.raises(ProfileError, match="weights that are NaN"):
        classifier(max_iter=1).fit(da.from_array(X) * np.nan, NAMES)


def test_prediction_needs_a_fit_on_rows_of_the_same_shape(fitted):
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    with pytest.raises(ConfigError, match=r"fitted on \(4,\)"):
        fitted.predict(X[:, :2])


def test_prediction_refuses_columns_in_another_order():
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ConfigError, match=r"fitted on \['a', 'b', 'c', 'd'\]"):
        classifier(max_iter=1).fit(frame, NAMES).predict(frame[list("bacd")])
