"""Arithmetic on figures that may be unknown, which None stands for."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def ratio(amount: float | None, per: float | None) -> float | None:
    return None if amount is None or not per else amount / per


def percent_of(amount: float | None, whole: float | None) -> float | None:
    return times(ratio(amount, whole), 100)


def times(amount: float | None, factor: float) -> float | None:
    return None if amount is None else amount * factor


def total(values: Iterable[float | None]) -> float | None:
    """The sum of what is known, and None if nothing is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def weighted_mean(pairs: Iterable[tuple[float | None, float]]) -> float | None:
    """Of the values that are known, each paired with its weight."""
    known = [(value, weight) for value, weight in pairs if value is not None]
    return ratio(sum(value * weight for value, weight in known), sum(weight for _, weight in known))


def mean_of_known(values: Iterable[float | None]) -> float | None:
    return weighted_mean((value, 1) for value in values)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
