"""How a batch of any form reaches the model, and where its loss comes from. docs/trainer.md has the rules."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from itwin_profile.common.log import warn_once
from itwin_profile.errors import ConfigError

_TARGET_NAMES = ("labels", "label", "targets", "target", "y")
_OPTIONAL_TARGET_NAMES = ("labels", "targets")  # An optional `y` is more often a condition.
_WHOLE_BATCH_NAMES = ("batch", "data", "sample")


class Forward(NamedTuple):
    """The result of a forward pass. The last two are None where the model or the batch has none."""

    loss: torch.Tensor
    predictions: Any
    targets: Any


class _Signature(NamedTuple):
    """The parameters of a model's `forward`."""

    names: tuple[str, ...] = ("input",)
    required: tuple[str, ...] = ("input",)
    takes_any: bool = False


class _Call(NamedTuple):
    """The arguments for the model."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    targets: Any
    shows_targets: bool
    is_whole: bool = False  # The batch is one argument, so the model may never have looked at the targets.
    must_give_loss: bool = False  # since it could do without the targets, which might leak into its predictions


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, list | tuple):
        parts = [to_device(part, device) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    if hasattr(batch, "to"):
        return batch if (moved := batch.to(device)) is None else moved
    if isinstance(batch, Mapping):
        return {name: to_device(part, device) for name, part in batch.items()}
    if dataclasses.is_dataclass(batch):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(moved, field.name, to_device(getattr(batch, field.name), device))  # It may be frozen.
        return moved
    return batch


def run_model(
    model: Callable[..., Any], module: nn.Module, batch: Any, get_loss: Callable[[], Any], is_loss_chosen: bool
) -> Forward:
    """`model` is `module`, or a wrapper of it. A loss that the user has chosen goes before the model's own."""
    call = _call_for(batch, _signature_of(getattr(type(module), "forward", None)), is_loss_chosen)
    outputs = model(*call.args, **call.kwargs)
    own_loss, predictions = _split_outputs(outputs, may_hold_loss=call.shows_targets or call.targets is None)
    if predictions is None and is_loss_chosen and getattr(call.targets, "numel", int)() == 1:
        predictions = outputs  # For one sample, a prediction may look like a loss.
    can_compute = predictions is not None and call.targets is not None
    if own_loss is not None and not (is_loss_chosen and can_compute):
        if call.is_whole and can_compute and isinstance(outputs, tuple):
            warn_once(
                "the single number that the model returns is taken as its whole loss; set config.loss if it is not"
            )
        return Forward(own_loss, predictions, call.targets)
    if call.must_give_loss:
        raise ConfigError("the model was given the targets and returned no loss; set config.loss to call it without")
    if not can_compute:
        raise ConfigError(
            f"the model returned no loss, and the batch ({type(batch).__name__}) has no targets: give them last in a "
            f"tuple, or name them one of {', '.join(_TARGET_NAMES)}; or else override train_step"
        )
    return Forward(get_loss()(predictions, call.targets), predictions, call.targets)


@functools.lru_cache(maxsize=64)
def _signature_of(forward: Any) -> _Signature:
    try:
        _, *parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):  # as for TorchScript
        return _Signature()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = tuple(each.name for each in named if each.default is each.empty)
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    return _Signature(tuple(each.name for each in named), required, takes_any)


def _call_for(batch: Any, signature: _Signature, is_loss_chosen: bool) -> _Call:
    if isinstance(batch, list | tuple):
        return _call_for_sequence(batch, signature, is_loss_chosen)
    if isinstance(batch, Mapping):
        return _call_for_mapping(batch, signature)
    attributes = (getattr(batch, name, None) for name in _TARGET_NAMES)
    return _Call(
        [batch], {}, next((each for each in attributes if each is not None), None), shows_targets=True, is_whole=True
    )


def _call_for_sequence(batch: Sequence[Any], signature: _Signature, is_loss_chosen: bool) -> _Call:
    if len(batch) == 1:
        return _Call(batch, {}, None, shows_targets=False)
    *inputs, targets = batch
    if len(inputs) == 1 and isinstance(inputs[0], Mapping) and _takes_by_name(signature, inputs[0]):
        return _call_for_mapping(inputs[0], signature)._replace(targets=targets)
    if len(signature.required) == len(batch):
        return _Call(batch, {}, targets, shows_targets=True)
    optional = [name for name in signature.names[len(inputs) :] if name in _OPTIONAL_TARGET_NAMES]
    if optional and not is_loss_chosen:
        return _Call(inputs, {optional[0]: targets}, targets, shows_targets=True, must_give_loss=True)
    return _Call(inputs, {}, targets, shows_targets=False)


def _call_for_mapping(batch: Mapping[str, Any], signature: _Signature) -> _Call:
    target_name = next((name for name in _TARGET_NAMES if name in batch), None)
    targets = None if target_name is None else batch[target_name]
    if _takes_by_name(signature, batch):
        tensors = [name for name, value in batch.items() if isinstance(value, torch.Tensor)]
        kwargs = {
            name: batch[name] for name in batch if name in signature.names or (signature.takes_any and name in tensors)
        }
        if dropped := [name for name in tensors if name not in kwargs and name != target_name]:
            warn_once(f"the model's forward does not take the batch's {', '.join(map(str, dropped))}")
        return _Call([], kwargs, targets, shows_targets=target_name in kwargs)
    inputs = [value for name, value in batch.items() if name != target_name and isinstance(value, torch.Tensor)]
    if len(inputs) == 1 and not set(signature.names[:1]) & set(_WHOLE_BATCH_NAMES):
        return _Call(inputs, {}, targets, shows_targets=False)
    if signature.names[:1] in (("input",), ("x",)):  # as in torch and torchvision, whose modules take no dict
        raise ConfigError(
            f"the batch has {', '.join(map(str, batch))}, and the model takes one tensor. Leave one input in the "
            f"batch, with targets named one of {', '.join(_TARGET_NAMES)}; or else override train_step"
        )
    return _Call([batch], {}, targets, shows_targets=True, is_whole=True)


def _takes_by_name(signature: _Signature, batch: Mapping[str, Any]) -> bool:
    has_match = any(name in batch for name in signature.names) or (signature.takes_any and not signature.names)
    return has_match and all(name in batch for name in signature.required)


def _split_outputs(outputs: Any, may_hold_loss: bool) -> tuple[torch.Tensor | None, Any]:
    """The model's own loss, and its predictions."""
    if isinstance(outputs, torch.Tensor):
        return (outputs, None) if may_hold_loss and outputs.ndim == 0 else (None, outputs)
    if may_hold_loss and type(outputs) in (list, tuple):
        tensors = [each for each in outputs if isinstance(each, torch.Tensor)]
        if (loss := next((each for each in tensors if each.ndim == 0), None)) is not None:
            return loss, next((each for each in tensors if each.ndim), None)
    loss, logits = (
        outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
        for name in ("loss", "logits")
    )
    if logits is None and isinstance(outputs, Mapping) and outputs.keys() == {"out"}:  # torchvision's segmentation
        logits = outputs["out"]
    if not may_hold_loss or loss is None:
        return None, outputs if logits is None else logits
    return loss, logits
