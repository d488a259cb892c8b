"""The hyperparameters of `TorchTrainer`, which remember whether anything has read them."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.trainer import itwinai_keys
from itwin_profile.trainer.parts import COLLATE_FUNCTIONS, LOSSES, OPTIMIZERS, SCHEDULERS, parse_part
from itwin_profile.trainer.targets import TARGET, is_target, name_of
from itwin_profile.trainer.values import amount, count, one_of, positive_amount, switch, whole_number

# Ours, and Lightning's spellings of them.
_PRECISIONS = {
    **{name: name for name in ("fp32", "tf32", "bf16", "fp16")},
    "32": "fp32",
    "32-true": "fp32",
    "bf16-mixed": "bf16",
    "16": "fp16",
    "16-mixed": "fp16",
}
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_MISSPELLING = 0.85  # difflib's likeness, from which a key that nothing has read is taken for one of ours


def _precision(name: str, value: Any) -> str:
    return _PRECISIONS[one_of(name, str(value), _PRECISIONS)]


def _compile(name: str, value: Any) -> bool | str:
    try:
        return switch(name, value)
    except ConfigError:
        return one_of(name, value, ("true", "false", *_COMPILE_MODES))


def _betas(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ConfigError(f"{name} must be two numbers, such as [0.9, 0.999], not {value!r}")
    return amount(name, value[0]), amount(name, value[1])


def _step_size(name: str, value: Any) -> int | list[int]:
    return [count(name, each) for each in value] if isinstance(value, list | tuple) else count(name, value)


class _Key(NamedTuple):
    """One with a default of None may be given as that too."""

    default: Any
    parse: Callable[[str, Any], Any]


KEYS = {
    "batch_size": _Key(32, count),
    "loss": _Key("cross_entropy", partial(parse_part, names=LOSSES)),
    "optimizer": _Key("adam", partial(parse_part, names=OPTIMIZERS)),
    "optim_lr": _Key(1e-3, amount),
    "optim_weight_decay": _Key(0.0, amount),
    "optim_momentum": _Key(0.0, amount),
    "optim_betas": _Key((0.9, 0.999), _betas),
    "lr_scheduler": _Key(None, partial(parse_part, names=SCHEDULERS)),
    "lr_scheduler_step_size": _Key(10, _step_size),
    "lr_scheduler_gamma": _Key(0.95, positive_amount),
    "lr_scheduler_interval": _Key("epoch", partial(one_of, choices=("epoch", "step"))),
    "shuffle_train": _Key(True, switch),
    "shuffle_validation": _Key(False, switch),
    "shuffle_test": _Key(False, switch),
    "collate_fn": _Key(None, partial(parse_part, names=COLLATE_FUNCTIONS)),
    "num_workers_dataloader": _Key(0, partial(whole_number, minimum=0)),
    "prefetch_factor": _Key(2, count),
    "pin_gpu_memory": _Key(True, switch),
    "precision": _Key("fp32", _precision),
    "gradient_accumulation_steps": _Key(1, count),
    "gradient_clip_norm": _Key(None, positive_amount),
    "compile": _Key(False, _compile),
    "dist_backend": _Key(None, partial(one_of, choices=("nccl", "gloo", "mpi"))),
}


class TrainingConfig:
    """The keys under `config`, as attributes. A subclass of the trainer may have keys of its own.

    A key becomes a real attribute when it is first read. So the trainer knows which keys took effect, whoever
    reads them, and later reads cost nothing.
    """

    def __init__(self, given: Mapping[str, Any], allow_extra: bool = True) -> None:
        if not isinstance(given, Mapping):
            raise ConfigError(f"config must be a mapping, such as {{batch_size: 64}}, not {given!r}")
        self._given = dict(given)
        self._values = {name: key.default for name, key in KEYS.items()}
        for name, value in given.items():
            if name not in KEYS and name not in itwinai_keys.CONFIG_KEYS and not allow_extra:
                raise _unknown(name)
            is_off = name in KEYS and KEYS[name].default is None and str(value).lower() in ("none", "false")
            self._values[name] = None if is_off else KEYS[name].parse(name, value) if name in KEYS else value

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(f"the training config has no '{name}'")
        return vars(self).setdefault(name, self._values[name])

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def peek(self, name: str) -> Any:
        """The value, for code that only prepares for a key's reader."""
        return vars(self).get(name, self._values[name])

    def is_given(self, name: str) -> bool:
        return name in self._given

    def is_read(self, name: str) -> bool:
        return name in vars(self)

    def unread_keys(self) -> list[str]:
        """Those that were given. A key that says to leave a thing off needs no reader."""
        unread = [name for name in self._given if not self.is_read(name)]
        return [name for name in unread if name not in KEYS or self._values[name] not in (None, False)]

    def refuse_misspellings(self) -> None:
        """For when the set-up has read its keys, and so has gone on without one that is spelt nearly like them."""
        defaulted = [name for name in KEYS if self.is_read(name) and not self.is_given(name)]
        for name in self.unread_keys():
            if name not in KEYS and get_close_matches(str(name), defaulted, cutoff=_MISSPELLING):
                raise _unknown(name)

    def as_params(self) -> dict[str, Any]:
        """The keys that have been read, with a `_target_` entry as it was written."""
        params = {}
        for name, value in vars(self).items():
            if name in self._values and is_target(written := self._given.get(name, {})):
                arguments = {f"{name}.{key}": each for key, each in written.items() if key != TARGET}
                params.update({name: written[TARGET], **arguments})
            elif name in self._values:
                params[name] = name_of(value) if callable(value) else value
        return params


def _unknown(name: object) -> ConfigError:
    return ConfigError(f"config has an unknown key '{name}'. {did_you_mean(str(name), KEYS)}")
