"""Unit conversions, and figures as people read them."""

from collections.abc import Collection, Iterable
from itertools import groupby

JOULES_PER_KWH = 3.6e6
BYTES_PER_MIB = 1 << 20
UNKNOWN = "n/a"


def format_energy(joules: float | None) -> str:
    if joules is None:
        return UNKNOWN
    if joules >= JOULES_PER_KWH:
        return f"{joules / JOULES_PER_KWH:,.2f} kWh"
    if joules >= 1e4:
        return f"{joules / 1e3:,.1f} kJ"
    return f"{joules:,.0f} J" if joules >= 100 else f"{joules:.3g} J"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 180:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"


def format_step_time(seconds: float | None) -> str:
    return format_number(1e3 * seconds, "ms") if seconds is not None and seconds < 1 else format_duration(seconds)


def format_percent(percent: float | None) -> str:
    return UNKNOWN if percent is None else f"{percent:.0f}%"


def format_number(value: float | None, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    return (f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}").rstrip()


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def mean(values: Collection[float]) -> float:
    """Not the one of `statistics`, since that is a name which users give to their own files."""
    return sum(values) / len(values)
