"""Builds a trainer and its data from a YAML file."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from itwin_profile.errors import ConfigError
from itwin_profile.settings import SETTING_NAMES, Settings, parse_bool
from itwin_profile.trainer import itwinai_keys
from itwin_profile.trainer.targets import (
    TARGET,
    call,
    check_arguments,
    instantiate,
    is_target,
    key_path,
    parameters_of,
    resolve,
)
from itwin_profile.trainer.yaml_file import Scalar, load_yaml

_DEFAULT_TRAINER = "itwin_profile.trainer.TorchTrainer"
_DATASETS = ("train_dataset", "validation_dataset", "test_dataset")
_PARTS = ("loss", "optimizer", "lr_scheduler", "collate_fn")  # of `config`
_CONVERSIONS: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "bool": parse_bool}
_SETTING_TYPES = {setting.name: setting.type for setting in fields(Settings)}


@dataclass(frozen=True)
class TrainingJob:
    """A trainer and its datasets."""

    trainer: Any
    datasets: dict[str, Any]


def build_job(path: Path, overrides: Sequence[str] = ()) -> TrainingJob:
    """The file's top level is the trainer's arguments, the monitor's settings, the datasets, and variables."""
    try:
        return _build(path, overrides)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _build(path: Path, overrides: Sequence[str]) -> TrainingJob:
    # What itwinai's Ray keys hold need not be valid here.
    file = load_yaml(path, overrides, unresolved=itwinai_keys.OF_RAY)
    if "training_pipeline" in file.values:
        raise ConfigError(
            "training_pipeline is itwinai's. Move its trainer's block to the top level, with the datasets."
        )
    settings = {
        name: _typed(file.values[name], name, _SETTING_TYPES[name]) for name in file.values.keys() & SETTING_NAMES
    }
    Settings.parse(settings)  # before torch is imported
    sys.path += [folder for folder in (os.getcwd(), str(path.parent.absolute())) if folder not in sys.path]

    trainer = file.values.get(TARGET, _DEFAULT_TRAINER)
    own_keys = parameters_of(resolve(trainer, TARGET)).by_name
    known = {*own_keys, *SETTING_NAMES, *_DATASETS, *itwinai_keys.ARGUMENTS}
    entries = {name: value for name, value in file.values.items() if name in known or name not in file.variables}
    check_arguments({**entries, TARGET: trainer}, "", also_known=known)
    arguments = {**_typed({**entries, TARGET: trainer}, ""), **settings}
    for name in ("model", "train_dataset") if trainer == _DEFAULT_TRAINER else ():
        if not is_target(arguments.get(name)):
            raise ConfigError(f"{name} is missing, or has no {TARGET}; configs/quickstart.yaml shows one")

    if str(seed := arguments.get("random_seed", 0)).isdecimal() and "torch" in sys.modules:
        from itwin_profile.trainer.seeds import seed_process

        seed_process(int(seed))  # The model's first weights are drawn here.
    datasets = {name: instantiate(arguments.pop(name), name) for name in _DATASETS if name in arguments}
    for name, dataset in datasets.items():
        if isinstance(dataset, str | int | float | dict):
            raise ConfigError(f"{name} must be a dataset, made by a {TARGET} entry, not {dataset!r}")
    return TrainingJob(_make_trainer(arguments), datasets)


def _make_trainer(arguments: dict[str, Any]) -> Any:
    built = {name: _build_argument(name, value) for name, value in arguments.items() if name != TARGET}
    return call(resolve(arguments[TARGET], TARGET), "", **built)


def _build_argument(name: str, value: Any) -> Any:
    if name == "config" and isinstance(value, dict) and TARGET not in value:
        # The trainer builds its own parts, so that it can log them as they are written.
        return {key: each if key in _PARTS else instantiate(each, key_path(name, key)) for key, each in value.items()}
    return instantiate(value, name, may_defer=name == "metrics")


def _typed(node: Any, where: str, annotation: Any = None) -> Any:
    """Checks every name before anything is built, and reads each scalar by the type of its key."""
    if isinstance(node, Scalar):
        is_switch = node.text.lower() in ("true", "false")  # Unlike `no` or `on`, nobody means these as text.
        return node.text if _is_for_text(annotation) and not is_switch else node.value
    if isinstance(node, str):  # It has quotes, or comes from a variable.
        return _from_text(node, annotation)
    if isinstance(node, list):
        return [_typed(child, key_path(where, index), annotation) for index, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    types = {}
    if TARGET in node:
        if where:
            check_arguments(node, where)
        parameters = parameters_of(resolve(node[TARGET], key_path(where, TARGET))).by_name
        types = {name: _type_of(parameter) for name, parameter in parameters.items()}
    elif where.partition(".")[0] in ("logger", "model", *_DATASETS):
        for name in get_close_matches(TARGET, map(str, node), n=1, cutoff=0.85):
            raise ConfigError(f"{key_path(where, name)} is not a key. Did you mean '{TARGET}'?")
    return {name: _typed(child, key_path(where, name), types.get(name)) for name, child in node.items()}


def _type_of(parameter: inspect.Parameter) -> Any:
    return type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation


def _type_names(annotation: Any) -> set[str]:
    """Its words, since an annotation may itself be text."""
    return set(re.findall(r"\w+", str(annotation))) - {"class", "typing", "Optional", "Union", "None", "NoneType"}


def _is_for_text(annotation: Any) -> bool:
    names = _type_names(annotation)
    return bool(names & {"str", "Path", "PathLike"}) and not names & {"int", "float", "bool", "Any"}


def _from_text(text: str, annotation: Any) -> Any:
    """For a key that takes no text. What does not convert is left to its target to refuse."""
    names = _type_names(annotation)
    for name in _CONVERSIONS if names <= _CONVERSIONS.keys() else ():
        with suppress(ValueError):
            if name in names:
                return _CONVERSIONS[name](text)
    return text
