"""The changes that a trial can make from outside a script, and the jobs that each is for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from itwin_profile.recording.steps import LoaderFacts

_MIN_WORKERS = 8  # Loading often waits for a disk, so more workers than cores may pay.
_MAX_WORKERS = 16


@dataclass(frozen=True)
class Order:
    """What a run of the script is to do."""

    outbox: str
    seconds: float
    change: str | None = None
    workers: int = 0
    threads: int = 1


@dataclass(frozen=True)
class Timing:
    """What a run has shown."""

    calls_per_s: float  # of its optimisers, or else of its loaders
    loader: LoaderFacts | None = None
    uses_cuda: bool = False
    may_use_tf32: bool = False  # whether it is off, on a card that has it, and not by the script's wish
    threads: int = 1
    cores: float = 1.0

    @property
    def advised_workers(self) -> int:
        if self.loader is None or self.loader.uses_cuda:
            return 0
        return 1 if self.loader.repeats_in_workers else min(max(round(self.cores), _MIN_WORKERS), _MAX_WORKERS)

    @property
    def advised_threads(self) -> int:
        return max(int(self.cores) - (self.loader.workers if self.loader else 0), 1)


class Change(NamedTuple):
    """When a change is worth a trial, and how the user would make it."""

    applies: Callable[[Timing], object]
    edit: Callable[[Timing], str]


def _at_loader(base: Timing, edit: str) -> str:
    return f"{base.loader.built_at if base.loader and base.loader.built_at else 'the DataLoader'}: {edit}"


def _workers_edit(base: Timing) -> str:
    persists = base.loader is not None and not base.loader.changes_between_epochs
    return _at_loader(base, f"num_workers={base.advised_workers}" + ", persistent_workers=True" * persists)


CHANGES = {
    "workers": Change(lambda base: base.loader and base.advised_workers > base.loader.workers, _workers_edit),
    "pinning": Change(
        lambda base: base.uses_cuda and base.loader and not (base.loader.pins or base.loader.uses_cuda),
        lambda base: _at_loader(base, "pin_memory=True"),
    ),
    "threads": Change(
        lambda base: base.threads > base.advised_threads, lambda base: f"torch.set_num_threads({base.advised_threads})"
    ),
    "tf32": Change(
        lambda base: base.may_use_tf32,
        lambda base: 'torch.set_float32_matmul_precision("high"); results change slightly',
    ),
    "free-loader": Change(lambda base: base.loader, lambda base: "none: this is the most that any loader could gain"),
}
