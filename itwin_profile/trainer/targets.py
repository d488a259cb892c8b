"""`_target_` entries: a mapping with that key is a call of that class or function, with its other keys as arguments."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError, did_you_mean

TARGET = "_target_"
PARTIAL = "_partial_"  # As in Hydra: true gives the function with its arguments, and does not call it.


class Parameters(NamedTuple):
    """What a class or function takes by name."""

    by_name: dict[str, inspect.Parameter]
    takes_any: bool


def is_target(node: Any) -> bool:
    return isinstance(node, Mapping) and TARGET in node


def key_path(where: str, name: object) -> str:
    return f"{where}.{name}" if where else str(name)


def resolve(dotted_name: Any, key: str) -> Callable[..., Any]:
    if not isinstance(dotted_name, str) or "." not in dotted_name:
        raise ConfigError(
            f"{key} must be a dotted name such as itwin_profile.loggers.MLFlowLogger, not {dotted_name!r}"
        )
    module_name, _, name = dotted_name.rpartition(".")
    try:
        module = pkgutil.resolve_name(module_name)
        found = getattr(module, name, None)
    except Exception as error:
        raise ConfigError(f"{key}: cannot import {dotted_name} ({describe(error)})") from None
    if not callable(found):
        names = getattr(module, "__all__", [attribute for attribute in dir(module) if not attribute.startswith("_")])
        raise ConfigError(f"{key}: {module_name} has no class or function '{name}'. {did_you_mean(name, names)}")
    return found  # type: ignore[no-any-return]


def parameters_of(target: Callable[..., Any]) -> Parameters:
    """A class's **kwargs go to its bases."""
    found: dict[str, inspect.Parameter] = {}
    classes = getattr(target, "__mro__", [])[:-1]
    constructors = [getattr(kind, name) for kind in classes for name in ("__new__", "__init__") if name in vars(kind)]
    for function in constructors or [target]:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            break
        for parameter in parameters[1 if constructors else 0 :]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(parameter.name, parameter)
        if not any(each.kind == each.VAR_KEYWORD and each.name != "settings" for each in parameters):
            return Parameters(found, takes_any=False)
    return Parameters(found, takes_any=True)


def check_arguments(node: Mapping[Any, Any], where: str, also_known: Collection[str] = ()) -> None:
    parameters = parameters_of(resolve(node[TARGET], key_path(where, TARGET)))
    known = [*parameters.by_name, *also_known]
    unknown = [name for name in node if name not in (TARGET, PARTIAL, *known) and not parameters.takes_any]
    if unknown:
        first, *others = (key_path(where, name) for name in unknown)
        also = f" Nor are these: {', '.join(others)}." if others else ""
        hint = did_you_mean(str(unknown[0]), known)
        raise ConfigError(f"{first} is not a key of {node[TARGET].rpartition('.')[2]}. {hint}{also}")


def instantiate(node: Any, where: str, may_defer: bool = False) -> Any:
    """With `may_defer`, a target that needs further arguments, as an optimiser does, is not called yet."""
    if isinstance(node, list):
        return [instantiate(child, key_path(where, index), may_defer) for index, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if TARGET not in node:
        return {name: instantiate(child, key_path(where, name), may_defer) for name, child in node.items()}
    arguments = instantiate({name: child for name, child in node.items() if name not in (TARGET, PARTIAL)}, where)
    target = resolve(node[TARGET], key_path(where, TARGET))
    if node.get(PARTIAL) or (may_defer and _lacks_arguments(target, arguments)):
        return functools.partial(target, **arguments)
    return call(functools.partial(target, **arguments), where)


def _lacks_arguments(target: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return False
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return any(each.default is each.empty and each.name not in arguments for each in named)


def call(target: Callable[..., Any], where: str, *args: Any, **kwargs: Any) -> Any:
    """A failure is a mistake in the configuration at `where`."""
    try:
        return target(*args, **kwargs)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}" if where else str(error)) from None
    except Exception as error:
        raise ConfigError(f"{where or 'the trainer'}: {name_of(target)} cannot be built ({describe(error)})") from None


def without_arguments(part: Any) -> Any:
    """The class or function of a target that has not been called yet. Anything else is returned as it is."""
    return getattr(part, "func", part)


def name_of(part: Any) -> str:
    """The dotted name of a function or class, or of an object's class."""
    named = without_arguments(part)
    named = named if hasattr(named, "__qualname__") else type(named)
    return f"{named.__module__}.{named.__qualname__}"
