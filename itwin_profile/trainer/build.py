"""Builds a trainer and its data from a configuration with `_target_` entries."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.settings import SETTING_NAMES, Settings
from itwin_profile.trainer.yaml_file import load_yaml

TARGET = "_target_"
_DEFAULT_TRAINER = "itwin_profile.trainer.TorchTrainer"
_DATASETS = ("train_dataset", "validation_dataset")


@dataclass(frozen=True)
class TrainingJob:
    """A trainer and its datasets."""

    trainer: Any
    datasets: dict[str, Any]


def build_job(path: Path, overrides: Sequence[str] = ()) -> TrainingJob:
    """The file's top level is the trainer's arguments, the monitor's settings, and the datasets."""
    try:
        config = load_yaml(path, overrides)
        Settings.parse({name: config[name] for name in SETTING_NAMES if name in config})  # before torch is imported
        sys.path += [folder for folder in (os.getcwd(), str(path.parent.absolute())) if folder not in sys.path]
        config.setdefault(TARGET, _DEFAULT_TRAINER)
        is_stock = config[TARGET] == _DEFAULT_TRAINER
        _check(config, "", also_known=(*SETTING_NAMES, *_DATASETS))
        for name in ("model", "train_dataset") if is_stock else ():
            if not isinstance(config.get(name), dict) or TARGET not in config[name]:
                raise ConfigError(f"{name} is missing, or has no {TARGET}; configs/quickstart.yaml shows one")
        if isinstance(seed := config.get("random_seed", 0), int) and "torch" in sys.modules:
            sys.modules["torch"].manual_seed(abs(seed))  # The model's first weights are drawn here.
        datasets = {name: _instantiate(config.pop(name), name) for name in _DATASETS if name in config}
        for name, dataset in datasets.items():
            if isinstance(dataset, str | int | float | dict):
                raise ConfigError(f"{name} must be a dataset, made by a {TARGET} entry, not {dataset!r}")
        return TrainingJob(_instantiate(config, ""), datasets)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _key(where: str, name: object) -> str:
    return f"{where}.{name}" if where else str(name)


def _check(node: Any, where: str, also_known: Sequence[str] = ()) -> None:
    """Checks every name in the file before anything is built."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    if isinstance(node, dict) and TARGET in node:
        known, takes_any = _parameters(_resolve(node[TARGET], where))
        for name in node:
            if name not in (TARGET, *known, *also_known) and not takes_any:
                hint = did_you_mean(str(name), [*known, *also_known])
                raise ConfigError(f"{_key(where, name)} is not a key of {node[TARGET].rpartition('.')[2]}. {hint}")
    elif isinstance(node, dict) and where.partition(".")[0] in ("logger", "model", *_DATASETS):
        for name in get_close_matches(TARGET, map(str, node), n=1, cutoff=0.85):
            raise ConfigError(f"{_key(where, name)} is not a key. Did you mean '{TARGET}'?")
    for name, child in children:
        _check(child, _key(where, name))


def _resolve(target: Any, where: str) -> Callable[..., Any]:
    key = _key(where, TARGET)
    if not isinstance(target, str) or "." not in target:
        raise ConfigError(f"{key} must be a dotted name such as itwin_profile.loggers.MLFlowLogger, not {target!r}")
    module_name, _, name = target.rpartition(".")
    try:
        module = pkgutil.resolve_name(module_name)
        found = getattr(module, name, None)
    except Exception as error:
        raise ConfigError(f"{key}: cannot import {target} ({describe(error)})") from None
    if not callable(found):
        names = getattr(module, "__all__", [attribute for attribute in dir(module) if not attribute.startswith("_")])
        raise ConfigError(f"{key}: {module_name} has no class or function '{name}'. {did_you_mean(name, names)}")
    return found  # type: ignore[no-any-return]


def _parameters(target: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names that `target` takes, and whether it takes any. A class's **kwargs go to its bases."""
    names: list[str] = []
    initializers = [vars(kind)["__init__"] for kind in getattr(target, "__mro__", [])[:-1] if "__init__" in vars(kind)]
    for function in initializers or [target]:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            break
        names += [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        if not any(
            parameter.kind == parameter.VAR_KEYWORD and parameter.name != "settings" for parameter in parameters
        ):
            return [name for name in names if name != "self"], False
    return names, True


def _instantiate(node: Any, where: str) -> Any:
    if isinstance(node, list):
        return [_instantiate(child, _key(where, index)) for index, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: _instantiate(child, _key(where, name)) for name, child in node.items() if name != TARGET}
    if TARGET not in node:
        return arguments
    try:
        return _resolve(node[TARGET], where)(**arguments)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}" if where else str(error)) from None
    except Exception as error:
        raise ConfigError(f"{where or 'the trainer'}: {node[TARGET]} cannot be built ({describe(error)})") from None
