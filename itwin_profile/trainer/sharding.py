"""torch's `fully_shard`: which layers get shards of their own, and whole tensors for checkpoints."""

import copy
import sys
from collections import Counter
from typing import Any

import torch
from torch import nn

# A smaller layer is gathered with the one around it, since a collective of its own would cost more than it frees.
_MIN_BLOCK_PARAMETERS = 1_000_000


def shard(model: nn.Module, device: torch.device, world_size: int) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size,))
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for block in _blocks_of(model):
        if all(uses[id(parameter)] == 1 for parameter in block.parameters()):  # Tied weights must stay together.
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists of layers, such as a transformer's blocks."""
    blocks = []
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        if is_member and sum(parameter.numel() for parameter in child.parameters()) >= _MIN_BLOCK_PARAMETERS:
            blocks.append(child)
        else:
            blocks += _blocks_of(child)
    return blocks


def gathered(state: Any, is_kept: bool = True) -> Any:
    """With whole tensors on the CPU in place of shards. Every rank must call it, and those that keep none get None."""
    if _is_shard(state):
        whole = state.full_tensor()
        return whole.cpu() if is_kept else None
    if isinstance(state, dict):
        state = copy.copy(state)  # A module's has its layers' versions as an attribute.
        for key, value in state.items():
            state[key] = gathered(value, is_kept)
    return state


def sharded_like(part: Any, state: dict[Any, Any]) -> dict[Any, Any]:
    """A module's or an optimiser's whole state, cut as its parameters are."""
    if isinstance(part, nn.Module):
        own, state = part.state_dict(), copy.copy(state)
        state.update({name: _cut_like(own.get(name), value) for name, value in state.items()})
    elif isinstance(part, torch.optim.Optimizer):
        parameters = dict(enumerate(parameter for group in part.param_groups for parameter in group["params"]))
        moments = {
            number: {name: _cut_like(parameters.get(number), value) for name, value in values.items()}
            for number, values in state["state"].items()
        }
        state = {**state, "state": moments}
    return state


def _cut_like(parameter: Any, whole: Any) -> Any:
    if not _is_shard(parameter) or getattr(whole, "shape", None) != parameter.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _is_shard(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))
