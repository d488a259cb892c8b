"""The trainer's DataLoaders, and a pass over one."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from itwin_profile.errors import ConfigError
from itwin_profile.monitor.batches import count_samples, loader_batch_size
from itwin_profile.monitor.phases import phase
from itwin_profile.trainer.config import TrainingConfig
from itwin_profile.trainer.parts import COLLATE_FUNCTIONS, make_function
from itwin_profile.trainer.seeds import SeedingIndex, derived_seed
from itwin_profile.trainer.strategies import SingleProcessStrategy

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_EXHAUSTED = object()


class RankSampler(DistributedSampler[int]):
    """A rank's share of a dataset. Its order depends on the seed and the epoch alone."""

    is_padded = True  # to equal lengths, as training needs. Without, each example counts once.
    seeding_period = 0  # the batch size, where workers load

    def __len__(self) -> int:
        own = range(self.rank, len(self.dataset), self.num_replicas)  # type: ignore[arg-type]
        return self.num_samples if self.is_padded else len(own)

    def __iter__(self) -> Iterator[int]:
        for position, index in enumerate(islice(super().__iter__(), len(self))):
            if self.seeding_period and position % self.seeding_period == 0:
                index = SeedingIndex(index, derived_seed(self.seed, self.epoch, self.rank, position))
            yield index


def make_loader(
    stage: str, dataset: Any, config: TrainingConfig, strategy: SingleProcessStrategy, seed: int
) -> "DataLoader[Any] | None":
    if dataset is None:
        return None
    options = {"batch_size": config.batch_size, "num_workers": config.num_workers_dataloader}
    options["pin_memory"] = config.pin_gpu_memory and strategy.device().type == "cuda"
    if config.collate_fn is not None:
        options["collate_fn"] = make_function("collate_fn", config.collate_fn, COLLATE_FUNCTIONS)
    if config.num_workers_dataloader:
        options.update(prefetch_factor=config.prefetch_factor, persistent_workers=True)
        # Only a process's first epoch starts workers, so their seed must not be drawn from the model's numbers.
        options["generator"] = torch.Generator().manual_seed(derived_seed(seed, strategy.global_rank()))
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, **options)
    if stage == TRAIN and not len(dataset):
        raise ConfigError("train_dataset is empty")
    sampler = RankSampler(
        dataset, strategy.global_world_size(), strategy.global_rank(), config[f"shuffle_{stage}"], seed
    )
    sampler.is_padded = stage == TRAIN
    sampler.seeding_period = config.batch_size if config.num_workers_dataloader else 0
    return DataLoader(dataset, sampler=sampler, **options)


def count_batches(loader: Any) -> int | None:
    """None for a stream that does not tell."""
    try:
        return len(loader)
    except TypeError:
        return None


class Batch(NamedTuple):
    """What a loader gave, and its place in the epoch."""

    data: Any
    number: int
    samples: int  # 0 if that is not known
    is_last: bool = False  # Only a pass that looks ahead tells this.


def one_pass(loader: Iterable[Any], epoch: int, looks_ahead: bool = False) -> Iterator[Batch]:
    if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
        sampler.set_epoch(epoch)  # type: ignore[union-attr]
    if not looks_ahead:
        return _marked_batches(loader)
    pairs = pairwise(chain(_marked_batches(loader), [None]))
    return (batch._replace(is_last=following is None) for batch, following in pairs if batch is not None)


def spare_batches(loader: Any, other_loader: Any, strategy: SingleProcessStrategy) -> Iterator[Any]:
    """A sharded model's forward pass needs every rank. One with a shorter share runs a batch that does not count."""
    if strategy.is_sharded and (own := count_batches(loader)) is not None:
        for _ in range(strategy.broadcast_obj(own) - own):  # Rank 0's share is the longest.
            yield next(iter(loader if own else other_loader))


def _marked_batches(loader: Iterable[Any]) -> Iterator[Batch]:
    loading = phase("data loading")
    with loading:
        iterator = iter(loader)
        data = next(iterator, _EXHAUSTED)
    knows_sizes = hasattr(iterator, "_index_sampler")
    number = 0
    while data is not _EXHAUSTED:
        samples = loader_batch_size(iterator, data) if knows_sizes else None
        yield Batch(data, number, samples or count_samples(data))
        number += 1
        with loading:
            data = next(iterator, _EXHAUSTED)
