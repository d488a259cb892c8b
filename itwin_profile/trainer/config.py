"""The hyperparameters of `TorchTrainer`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.settings import parse_bool

LOSSES = {
    "cross_entropy": "CrossEntropyLoss",
    "mse": "MSELoss",
    "l1": "L1Loss",
    "nllloss": "NLLLoss",
    "bce": "BCEWithLogitsLoss",
}
OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop"}


@dataclass
class TrainingConfig:
    """Hyperparameters. Keys that it does not know are kept as attributes, for a subclass's own use."""

    batch_size: int = 32  # per rank
    loss: str = "cross_entropy"
    optimizer: str = "adam"
    optim_lr: float = 1e-3
    optim_weight_decay: float = 0.0
    shuffle_train: bool = True
    num_workers_dataloader: int = 0
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, 1)
        self.num_workers_dataloader = whole_number("num_workers_dataloader", self.num_workers_dataloader, 0)
        self.optim_lr = _rate("optim_lr", self.optim_lr)
        self.optim_weight_decay = _rate("optim_weight_decay", self.optim_weight_decay)
        self.shuffle_train = switch("shuffle_train", self.shuffle_train)
        self.loss = one_of("loss", self.loss, LOSSES)
        self.optimizer = one_of("optimizer", self.optimizer, OPTIMIZERS)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("extra", ()):
            return self.extra[name]
        raise AttributeError(f"the training config has no '{name}'")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], allow_extra: bool) -> "TrainingConfig":
        if not isinstance(values, Mapping):
            raise ConfigError(f"config must be a mapping, such as {{batch_size: 64}}, not {values!r}")
        known = [declared.name for declared in fields(cls) if declared.name != "extra"]
        extra = {name: value for name, value in values.items() if name not in known}
        for name in extra:
            if not allow_extra or get_close_matches(str(name), known, cutoff=0.85):
                raise ConfigError(f"config has an unknown key '{name}'. {did_you_mean(str(name), known)}")
        return cls(**{name: values[name] for name in known if name in values}, extra=extra)

    def as_params(self) -> dict[str, Any]:
        values = asdict(self)
        return {**values.pop("extra"), **values}


def whole_number(name: str, value: Any, minimum: int) -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if type(number) is not int or number < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return number


def switch(name: str, value: Any) -> bool:
    try:
        return parse_bool(value)
    except ValueError as error:
        raise ConfigError(f"{name} {error}") from None


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {did_you_mean(str(value), choices)}")
    return value.lower()


def _rate(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{name} must be a number of at least 0, not {value!r}")
