"""How a trainer spreads over processes. Method names are itwinai's."""

import copy
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from itwin_profile.common.ranks import discover_rank
from itwin_profile.errors import ConfigError
from itwin_profile.trainer import itwinai_keys, sharding
from itwin_profile.trainer.values import one_of

_MIN_TORCH_FOR_FSDP = "2.7"


class SingleProcessStrategy:
    """Training in one process, and the interface of every strategy."""

    name = "non-distributed"
    is_sharded = False  # True where every rank must take part in a forward pass and in a checkpoint

    def init(self, backend: str | None = None) -> None:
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

    def collect(self, model: Any) -> Any:
        """The trained model, as one process can use it."""
        return unwrapped(model)

    def without_sync(self, model: Any) -> AbstractContextManager[object]:
        """For a forward and backward pass whose gradients wait for a later batch's."""
        return nullcontext()

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank those of rank 0, such as BatchNorm's means, so that all score the model that is saved."""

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
            raise ConfigError("several ranks need MASTER_ADDR and MASTER_PORT: start them with torchrun")

    def init(self, backend: str | None = None) -> None:
        super().init()
        if dist.is_initialized():
            return
        backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
        if not dist.is_backend_available(backend) or (backend == "nccl" and not torch.cuda.is_available()):
            raise ConfigError(f"dist_backend cannot be {backend} on this machine; leave it out to have one chosen")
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

    def without_sync(self, model: Any) -> AbstractContextManager[object]:
        return getattr(model, "no_sync", nullcontext)()

    def share_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers():
            self._broadcast(buffer)

    def _broadcast(self, tensor: torch.Tensor) -> None:
        shared = tensor.detach().to(self.device()).contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)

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


class FSDPStrategy(DDPStrategy):
    """Each rank holds a share of the weights, the gradients and the optimiser's state.

    Accumulation reduces each batch's gradients, since holding them back would need their whole memory on each rank.
    """

    name = "torch-fsdp"
    is_sharded = True

    def __init__(self) -> None:
        super().__init__()
        if torch.__version__ < _MIN_TORCH_FOR_FSDP:
            raise ConfigError(f"strategy 'fsdp' needs torch {_MIN_TORCH_FOR_FSDP} or later")
        self._originals: dict[nn.Module, nn.Module] = {}

    def distribute(self, model: nn.Module) -> nn.Module:
        """It shards a copy. Sharding cannot be undone, and the user needs a model that works without the others."""
        if uncompiled(model) is not model:
            raise ConfigError("strategy 'fsdp' needs a model that is not compiled yet; set config.compile")
        for tensor in [*model.cpu().parameters(), *model.buffers()]:
            self._broadcast(tensor)
        sharded = sharding.shard(copy.deepcopy(model), self.device(), self.global_world_size())
        self._originals[sharded] = model
        return sharded

    def collect(self, model: Any) -> Any:
        for sharded, original in self._originals.items():
            original.load_state_dict(sharding.gathered(sharded.state_dict()))
        return self._originals.get(unwrapped(model), unwrapped(model))


def unwrapped(model: Any) -> Any:
    """Without the wrappers of `torch.compile` and DDP."""
    return uncompiled(without_ddp(model))


def without_ddp(model: Any) -> Any:
    inner = uncompiled(model)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel) else model


def uncompiled(model: Any) -> Any:
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def make_strategy(strategy: "str | SingleProcessStrategy | None") -> SingleProcessStrategy:
    """As in itwinai, a lone process has no distribution at all."""
    if isinstance(strategy, SingleProcessStrategy):
        return strategy
    if reason := itwinai_keys.STRATEGIES.get(str(strategy).lower()):
        raise ConfigError(f"strategy cannot be {strategy!r}, since {reason}. Use ddp, or fsdp for a large model.")
    kinds = {"ddp": DDPStrategy, "fsdp": FSDPStrategy, "single": SingleProcessStrategy}
    kind = kinds[one_of("strategy", strategy or "single", kinds)]
    return kind() if discover_rank().world_size > 1 else SingleProcessStrategy()
