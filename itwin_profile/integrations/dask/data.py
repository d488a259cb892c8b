"""`TorchDataLoader`: gives each rank its share of datasets or arrays."""

import functools
import os
from collections.abc import Iterator, Sized
from numbers import Integral
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

from itwin_profile.errors import ConfigError
from itwin_profile.integrations.dask import arrays
from itwin_profile.integrations.dask.placement import running_rank


class TorchDataLoader(LightningDataModule):
    """Each of `train`, `val` and `test` is a torch dataset, an array, or a tuple of arrays such as `(X, y)`.

    A dataset's `download()` is called once per node and its `load()` once per rank, where it has them.
    Of arrays, NumPy or Dask, each rank holds only its own rows. `shuffle` and `drop_last` are for `train`.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        batch_size: int = 64,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if train is None:
            raise ConfigError("train must be a dataset or arrays, not None")
        self.batch_size = positive_integer("batch_size", batch_size)
        self.shuffle, self.drop_last, self.seed = shuffle, drop_last, seed
        given = {"train": train, "val": val, "test": test}
        self._sources = {name: _check_source(source, name) for name, source in given.items() if source is not None}
        self._shares: dict[tuple[str, int, int], TensorDataset] = {}
        self._has_downloaded = self._has_loaded = False
        if val is None and type(self).val_dataloader is TorchDataLoader.val_dataloader:
            # Lightning takes any override of this hook to mean that there is validation data.
            vars(self)["val_dataloader"] = functools.partial(LightningDataModule.val_dataloader, self)

    def prepare_data(self) -> None:
        # With devices=1, Lightning takes each worker for a node and calls this on all of them.
        info = running_rank()
        if not self._has_downloaded and (info is None or info.local_rank == 0):
            self._call_on_datasets("download")
            self._has_downloaded = True

    def setup(self, stage: str | None = None) -> None:
        if not self._has_loaded:
            self._call_on_datasets("load")
            self._has_loaded = True

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def _call_on_datasets(self, method: str) -> None:
        datasets = {id(dataset): dataset for source in self._sources.values() for dataset in _datasets_in(source)}
        for dataset in datasets.values():
            if callable(hook := getattr(dataset, method, None)):
                hook()

    def _place(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        if self.trainer is not None:
            return self.trainer.global_rank, self.trainer.world_size
        return (info.rank, info.world_size) if (info := running_rank()) else (0, 1)

    def _loader(self, name: str) -> DataLoader[Any]:
        if name not in self._sources:
            raise ConfigError(f"this TorchDataLoader was given no {name} data")
        self.setup()
        dataset, is_training = self._sources[name], name == "train"
        rank, world_size = self._place()
        drop_last = self.drop_last and is_training
        if isinstance(dataset, IterableDataset):  # Only it knows how to divide itself.
            return DataLoader(dataset, self.batch_size, drop_last=drop_last)
        if not (rows := len(dataset[0] if isinstance(dataset, _Columns) else dataset)):
            raise ConfigError(f"{name} is empty")
        if is_training:
            check_enough_rows(rows, world_size)
        elif batch_size := _batch_size_for_exact_shares(rows, world_size, self.batch_size):
            return self._loader_of_exact_share(name, rows, batch_size)
        if isinstance(dataset, _Columns):
            if (key := (name, rank, world_size)) not in self._shares:
                self._shares[key] = TensorDataset(*arrays.fetch(dataset, arrays.share_of(rows, rank, world_size)))
            # Still a DistributedSampler, or Lightning would add one and divide the share again.
            dataset, rank, world_size = self._shares[key], 0, 1
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed
        sampler: DistributedSampler[Any] = DistributedSampler(
            dataset, world_size, rank, shuffle=self.shuffle and is_training, seed=seed
        )
        return DataLoader(dataset, self.batch_size, sampler=sampler, drop_last=drop_last)

    def _loader_of_exact_share(self, name: str, rows: int, batch_size: int) -> DataLoader[Any]:
        """Each row is in one rank's share alone, so that it counts once in a score."""
        source, (rank, world_size) = self._sources[name], self._place()
        start, stop = rank * rows // world_size, (rank + 1) * rows // world_size
        if not isinstance(source, _Columns):
            share: Any = Subset(source, range(start, stop))
        elif (share := self._shares.get(key := (name, rank, world_size))) is None:
            share = self._shares[key] = TensorDataset(*arrays.fetch(source, slice(start, stop)))
        return DataLoader(share, batch_size, sampler=DistributedSampler(share, 1, 0, shuffle=False))


def _batch_size_for_exact_shares(rows: int, world_size: int, largest: int) -> int | None:
    """Shares differ by a row, yet every rank must have as many batches. None if no size does that, or all do."""
    fewest_rows, rest = divmod(rows, world_size)
    return next((size for size in range(largest, 1, -1) if rest and fewest_rows % size), None)


class _Columns(tuple[Any, ...]):
    """Checked arrays of one length."""


def _check_source(source: Any, name: str) -> Any:
    if arrays.is_array(source):
        source = (source,)
    if isinstance(source, tuple | list) and source and all(map(arrays.is_array, source)):
        columns = _Columns(arrays.as_array(dataset, name) for dataset in source)
        arrays.count_rows(columns, f"the arrays of {name}")
        if odd := [column.dtype for column in columns if column.dtype.kind not in "biufc"]:
            raise ConfigError(f"the arrays of {name} must hold numbers, not {odd[0]}; encode labels as integers")
        return columns
    is_indexable = isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, str | dict)
    if not (is_indexable or isinstance(source, IterableDataset)):
        raise ConfigError(f"{name} must be a torch dataset, an array or a tuple of arrays, not {type(source).__name__}")
    return source


def _datasets_in(source: Any) -> Iterator[Any]:
    """Also those behind `random_split` and `+`."""
    if isinstance(source, Subset):
        yield from _datasets_in(source.dataset)
    elif isinstance(source, ConcatDataset):
        for dataset in source.datasets:
            yield from _datasets_in(dataset)
    yield source


def positive_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def check_enough_rows(rows: int, workers: int) -> None:
    if rows < workers:
        raise ConfigError(f"there are fewer training rows ({rows}) than workers ({workers}); use fewer workers")
