"""`NeuralNetClassifier`: a scikit-learn estimator that trains a torch model, on a Dask cluster if there is one."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from numbers import Real
from pathlib import Path
from typing import Any

import dask
import torch
from distributed import get_worker
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import nn

from itwin_profile.errors import ConfigError, ProfileError
from itwin_profile.integrations.dask import arrays, inputs
from itwin_profile.integrations.dask.data import TorchDataLoader, check_enough_rows, positive_integer
from itwin_profile.integrations.dask.launch import choose_workers, current_client, run_dask_clustered
from itwin_profile.integrations.dask.measuring import check_monitor_arguments
from itwin_profile.integrations.dask.prediction import Predictor
from itwin_profile.integrations.dask.training import FitConfig, Trained, seeded, train
from itwin_profile.monitor import GPUMonitor

_SET_BY_FIT = ("max_epochs", "devices", "num_nodes", "strategy")
_SMALLEST_PREDICTION_BATCH = 256


class NeuralNetClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Trains a copy of `model` for `max_iter` epochs, with `batch_size` rows per step on each worker.

    `model` is a torch module that returns a logit for each class, or a function that makes one. A
    `LightningModule` with a `training_step` brings its own loss and optimiser; any other model gets
    `criterion` (cross-entropy) and `optimizer(parameters, lr=lr)` (Adam).

    `client` is a Dask client, None for the current one if there is one, or False to train here.
    `monitor` holds `GPUMonitor`'s arguments, and `trainer_arguments` more for Lightning's `Trainer`.

    After `fit`: `classes_`, `module_`, `history_`, `n_iter_`, `n_features_in_`, `summary_`, `job_folder_`.
    """

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        max_iter: int = 100,
        batch_size: int = 32,
        *,
        lr: float = 1e-3,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        criterion: Callable[..., torch.Tensor] | None = None,
        client: Any = None,
        workers: list[str | int] | None = None,
        monitor: Mapping[str, Any] | None = None,
        trainer_arguments: Mapping[str, Any] | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.lr = lr
        self.optimizer = optimizer
        self.criterion = criterion
        self.client = client
        self.workers = workers
        self.monitor = monitor
        self.trainer_arguments = trainer_arguments
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_clone__(self) -> "NeuralNetClassifier":
        """A connection and an open logger cannot be copied, so clones share them."""
        shared = {"client": self.client, "monitor": copy.copy(self.monitor)}
        own = {name: clone(value, safe=False) for name, value in self.get_params(False).items() if name not in shared}
        return type(self)(**own, **shared)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "client": False if self.client is False else None}

    def fit(self, X: Any, y: Any) -> "NeuralNetClassifier":
        self._check_parameters()
        client = self._choose_client()
        workers = choose_workers(client, self.workers) if client else []
        column_names = inputs.column_names(X)
        seed = int(check_random_state(self.random_state).randint(2**31))
        with seeded(seed), _computing_on(client):
            model = self._new_model()
            X, y = inputs.features(X, model), inputs.labels(y)
            rows = arrays.count_rows([X, y], "X and y")
            check_enough_rows(rows, len(workers))
            classes, codes = inputs.encode(y)
            inputs.try_model(model, X, len(classes))
        fit_config = self._fit_config(
            model, X, codes, seed, rows_per_rank=arrays.share_of(rows, 0, len(workers) or 1).stop
        )
        trained = self._fit_on_cluster(fit_config, client, workers) if client else self._fit_here(fit_config)
        model.load_state_dict(trained.weights)
        if any(parameter.isnan().any() for parameter in model.parameters()):
            raise ProfileError("training gave weights that are NaN; look for NaN or huge values in X, or lower lr")
        self.module_, self.classes_ = model.eval(), classes
        self.history_, self.n_iter_ = trained.history, len(trained.history)
        self._row_shape, self.n_features_in_ = X.shape[1:], X.shape[1]
        self._column_names = column_names
        return self

    def predict(self, X: Any) -> Any:
        """For a Dask array, a Dask array: nothing is computed yet."""
        return self._predictor().labels(self._features_to_predict(X, needs_length=False))

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes_`. For a Dask array, a Dask array."""
        return self._predictor().probabilities(self._features_to_predict(X, needs_length=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. Dask arrays are compared where they are."""
        with _computing_on(self._choose_client()):
            predicted, y = self._predictor().labels(self._features_to_predict(X, needs_length=True)), inputs.labels(y)
            arrays.count_rows([predicted, y], "X and y")
            is_right = y == predicted if arrays.is_lazy(y) else predicted == y
            if sample_weight is None:
                return float(is_right.mean())
            weights = arrays.as_array(sample_weight, "sample_weight")
            arrays.count_rows([y, weights], "y and sample_weight")
            return float((is_right * weights).sum() / weights.sum())

    def _check_parameters(self) -> None:
        positive_integer("max_iter", self.max_iter)
        positive_integer("batch_size", self.batch_size)
        if not isinstance(self.lr, Real) or not 0 < self.lr < float("inf"):
            raise ConfigError(f"lr must be a positive number, not {self.lr!r}")
        if self.optimizer is not None and not callable(self.optimizer):
            raise ConfigError(f"optimizer must be a class such as torch.optim.SGD, not {self.optimizer!r}")
        if self.criterion is not None and (isinstance(self.criterion, type) or not callable(self.criterion)):
            raise ConfigError(f"criterion must be a loss such as torch.nn.CrossEntropyLoss(), not {self.criterion!r}")
        if taken := [name for name in _SET_BY_FIT if name in (self.trainer_arguments or {})]:
            raise ConfigError(f"trainer_arguments cannot set {taken[0]}: it follows from max_iter and the workers")
        check_monitor_arguments(self.monitor)

    def _choose_client(self) -> Any:
        if self.client is not None:
            return None if self.client is False else self.client
        with suppress(ValueError):
            if get_worker():  # One fit of many, as in a search that runs on the cluster.
                return None
        return current_client()

    def _new_model(self) -> nn.Module:
        model: object = self.model
        if isinstance(model, nn.Module):
            model = copy.deepcopy(model)
        elif callable(model):
            model = model()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a torch.nn.Module, or a function that makes one, not {self.model!r}")
        return model.cpu()

    def _fit_config(self, model: nn.Module, X: Any, codes: Any, seed: int, rows_per_rank: int) -> FitConfig:
        # Batch normalisation cannot train on a batch of one row. Shuffling leaves out another each epoch.
        has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        drop_last = has_batch_norm and rows_per_rank > 1 and rows_per_rank % self.batch_size == 1
        return FitConfig(
            model=model,
            data=TorchDataLoader((X, codes), batch_size=self.batch_size, drop_last=drop_last, seed=seed),
            epochs=int(self.max_iter),
            optimizer=self.optimizer or torch.optim.Adam,
            lr=float(self.lr),
            criterion=self.criterion,
            seed=seed,
            trainer_arguments=dict(self.trainer_arguments or {}),
            verbose=bool(self.verbose),
        )

    def _fit_on_cluster(self, fit_config: FitConfig, client: Any, workers: list[str]) -> Trained:
        results = run_dask_clustered(train, client, monitor=self.monitor, workers=workers, fit_config=fit_config)
        self.summary_, self.job_folder_ = results.summary, results.job_folder
        assert results[0] is not None
        return results[0]

    def _fit_here(self, fit_config: FitConfig) -> Trained:
        monitor = GPUMonitor(**(self.monitor or {}))
        try:
            with monitor:
                trained = train(fit_config)
        finally:
            monitor.finish()
        self.summary_, self.job_folder_ = None, monitor.job_folder or Path(monitor.settings.savedir)
        with suppress(ProfileError):  # The monitor has said why it recorded nothing.
            self.summary_ = monitor.summary
        assert trained is not None
        return trained

    def _predictor(self) -> Predictor:
        check_is_fitted(self, "module_")
        return Predictor(self.module_, self.classes_, max(self.batch_size, _SMALLEST_PREDICTION_BATCH))

    def _features_to_predict(self, X: Any, needs_length: bool) -> Any:
        if (names := inputs.column_names(X)) and self._column_names and names != self._column_names:
            raise ConfigError(f"X has the columns {names}, but the model was fitted on {self._column_names}")
        X = inputs.features(X, self.module_, needs_length)
        if X.shape[1:] != self._row_shape:
            raise ConfigError(f"X has rows of shape {X.shape[1:]}, but the model was fitted on {self._row_shape}")
        return X


def _computing_on(client: Any) -> AbstractContextManager[Any]:
    """Makes Dask arrays compute on `client`, which need not be the default one."""
    return dask.config.set(scheduler=client) if client else nullcontext()
