"""Checks of single values. Each takes the key's name, for its message."""

import math
from collections.abc import Collection
from typing import Any

from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.settings import parse_bool


def whole_number(name: str, value: Any, minimum: int) -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if type(number) is not int or number < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return number


def count(name: str, value: Any) -> int:
    return whole_number(name, value, 1)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def switch(name: str, value: Any) -> bool:
    try:
        return parse_bool(value)
    except ValueError as error:
        raise ConfigError(f"{name} {error}") from None


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {did_you_mean(str(value), choices)}")
    return value.lower()


def amount(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{name} must be a number of at least 0, not {value!r}")


def positive_amount(name: str, value: Any) -> float:
    if not (number := amount(name, value)):
        raise ConfigError(f"{name} must be above 0")
    return number
