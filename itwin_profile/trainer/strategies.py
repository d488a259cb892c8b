"""How a trainer spreads over processes. Method names are itwinai's."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from itwin_profile.common.ranks import discover_rank
from itwin_profile.errors import ConfigError
from itwin_profile.trainer.config import one_of


class SingleProcessStrategy:
    """Training in one process, and the interface of every strategy."""

    name = "non-distributed"

    def init(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(self.device())

    def clean_up(self) -> None:
        pass

    def global_rank(self) -> int:
        return 0

    def local_rank(self) -> int:
        return 0

    def global_world_size(self) -> int:
        return 1

    @property
    def is_main_worker(self) -> bool:
        return self.global_rank() == 0

    def device(self) -> torch.device:
        if torch.cuda.is_available():
            return torch.device("cuda", self.local_rank() % torch.cuda.device_count())
        return torch.device("cpu")

    def distribute(self, model: nn.Module) -> nn.Module:
        return model.to(self.device())

    def training_sampler(self, dataset: Any, shuffle: bool, seed: int) -> "DistributedSampler[Any]":
        """Its order depends on the seed and the epoch alone, so a resumed job sees the same batches."""
        return DistributedSampler(dataset, self.global_world_size(), self.global_rank(), shuffle, seed)

    def sum_over_ranks(self, values: list[float]) -> list[float]:
        return values

    def barrier(self) -> None:
        pass

    def broadcast_obj(self, obj: Any, src_rank: int = 0) -> Any:
        return obj


class DDPStrategy(SingleProcessStrategy):
    """For processes started by torchrun: NCCL on GPUs, gloo without."""

    name = "torch-ddp"

    def __init__(self) -> None:
        self._rank = discover_rank()
        self._owns_group = False
        if not dist.is_initialized() and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise ConfigError("strategy 'ddp' needs MASTER_ADDR and MASTER_PORT: start the ranks with torchrun")

    def init(self) -> None:
        super().init()
        if not dist.is_initialized():
            backend = "nccl" if torch.cuda.is_available() else "gloo"
            dist.init_process_group(backend, rank=self.global_rank(), world_size=self.global_world_size())
            self._owns_group = True

    def clean_up(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()
            self._owns_group = False

    def global_rank(self) -> int:
        return self._rank.global_rank

    def local_rank(self) -> int:
        return self._rank.local_rank

    def global_world_size(self) -> int:
        return self._rank.world_size

    def distribute(self, model: nn.Module) -> nn.Module:
        device = self.device()
        return nn.parallel.DistributedDataParallel(model.to(device), [device] if device.type == "cuda" else None)

    def sum_over_ranks(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device())
        dist.all_reduce(tensor)
        return tensor.tolist()

    def barrier(self) -> None:
        dist.barrier()

    def broadcast_obj(self, obj: Any, src_rank: int = 0) -> Any:
        holder = [obj]
        dist.broadcast_object_list(holder, src_rank)
        return holder[0]


def make_strategy(strategy: "str | SingleProcessStrategy | None") -> SingleProcessStrategy:
    """As in itwinai, "ddp" in a lone process is no distribution at all."""
    if isinstance(strategy, SingleProcessStrategy):
        return strategy
    strategy = one_of("strategy", strategy or "single", ("ddp", "single"))
    return DDPStrategy() if strategy == "ddp" and discover_rank().world_size > 1 else SingleProcessStrategy()
