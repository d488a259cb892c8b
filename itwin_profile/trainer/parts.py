"""The loss, optimiser, scheduler and collate function that a configuration names."""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import lr_scheduler

from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.trainer.targets import (
    call,
    check_arguments,
    instantiate,
    is_target,
    parameters_of,
    resolve,
    without_arguments,
)

if TYPE_CHECKING:
    from itwin_profile.trainer.config import TrainingConfig

Part = Callable[..., Any]


def classes_in(module: ModuleType, base: type) -> dict[str, Part]:
    """By their names in lower case."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {
        name.lower(): value
        for name, value in public.items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }


LOSSES: dict[str, Part] = {
    **classes_in(nn, nn.modules.loss._Loss),  # These include itwinai's nllloss and bceloss.
    "cross_entropy": nn.CrossEntropyLoss,
    "mse": nn.MSELoss,
    "l2": nn.MSELoss,
    "l1": nn.L1Loss,
    "bce": nn.BCEWithLogitsLoss,
}
OPTIMIZERS = classes_in(torch.optim, torch.optim.Optimizer)
del OPTIMIZERS["lbfgs"]  # Its step needs a closure.
SCHEDULERS: dict[str, Part] = {
    "step": lr_scheduler.StepLR,
    "multistep": lr_scheduler.MultiStepLR,
    "constant": lr_scheduler.ConstantLR,
    "linear": lr_scheduler.LinearLR,
    "exponential": lr_scheduler.ExponentialLR,
    "polynomial": lr_scheduler.PolynomialLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "plateau": lr_scheduler.ReduceLROnPlateau,
}
COLLATE_FUNCTIONS: dict[str, Part] = {"default": torch.utils.data.default_collate}

# The arguments that keys of the configuration give.
_OPTIMIZER_KEYS = {
    "lr": "optim_lr",
    "weight_decay": "optim_weight_decay",
    "momentum": "optim_momentum",
    "betas": "optim_betas",
}
_SCHEDULER_KEYS = {"step_size": "lr_scheduler_step_size", "gamma": "lr_scheduler_gamma"}


def parse_part(key: str, value: Any, names: Mapping[str, Part]) -> str | Part:
    """One of `names`, or else what a dotted name, a `_target_` entry or Python gives."""
    if is_target(value):
        check_arguments(value, key)
        value = instantiate(dict(value), key, may_defer=True)
    if isinstance(value, str) and value.lower() in names:
        return value.lower()
    if isinstance(value, str) and "." in value:
        return resolve(value, key)
    if callable(value):
        return value  # type: ignore[no-any-return]
    if isinstance(value, str):
        raise ConfigError(f"{key} cannot be {value!r}. {did_you_mean(value.lower(), names)}")
    raise ConfigError(f"{key} must be a name or a _target_ entry, not {value!r}")


def make_function(key: str, part: str | Part, names: Mapping[str, Part]) -> Part:
    """For a part that is called on each batch. A class gives an instance."""
    found = names[part] if isinstance(part, str) else part
    return call(found, key) if isinstance(without_arguments(found), type) else found


def make_optimizer(config: "TrainingConfig", parameters: Iterable[nn.Parameter]) -> Any:
    part = config.optimizer
    factory = OPTIMIZERS[part] if isinstance(part, str) else part
    arguments = _arguments_from(config, factory, _OPTIMIZER_KEYS, with_defaults=isinstance(part, str))
    return call(factory, "optimizer", parameters, **arguments)


def make_scheduler(config: "TrainingConfig", optimizer: Any, count_turns: Callable[[], int]) -> Any:
    """`count_turns` tells how often it will be stepped in all."""
    part = config.lr_scheduler
    factory = SCHEDULERS[part] if isinstance(part, str) else part
    arguments = _arguments_from(config, factory, _SCHEDULER_KEYS, with_defaults=isinstance(part, str))
    if isinstance(arguments.get("step_size"), list):
        raise ConfigError("lr_scheduler_step_size can be a list only for lr_scheduler: multistep")
    if part == "multistep":
        size = config.lr_scheduler_step_size
        arguments["milestones"] = size if isinstance(size, list) else [size]
    if part == "plateau":
        arguments.update(patience=config.lr_scheduler_step_size, factor=config.lr_scheduler_gamma)
    if part == "cosine":
        arguments["T_max"] = count_turns()
    return call(factory, "lr_scheduler", optimizer, **arguments)


def _arguments_from(
    config: "TrainingConfig", factory: Part, keys: Mapping[str, str], with_defaults: bool
) -> dict[str, Any]:
    """Only what it takes is read. A `_target_` keeps the arguments that stand beside it, and its own defaults."""
    taken = parameters_of(without_arguments(factory)).by_name
    open_names = [name for name in keys if name in taken and name not in getattr(factory, "keywords", ())]
    return {
        name: getattr(config, keys[name])
        for name in open_names
        if with_defaults or config.is_given(keys[name]) or taken[name].default is taken[name].empty
    }
