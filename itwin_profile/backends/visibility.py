"""The rules by which CUDA and ROCm turn their environment variables into a list of devices."""

import os
import re
from collections.abc import Mapping, Sequence

VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_LEADING_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def visibility(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Those of the variables that are set, the one that has the last word first."""
    return {name: env[name] for name in VISIBILITY_VARIABLES if name in env}


def cuda_visible(value: str | None, uuids: Sequence[str]) -> list[int]:
    """Positions in `uuids` that CUDA_VISIBLE_DEVICES selects. The first entry fixes indices or UUIDs."""
    if value is None:
        return list(range(len(uuids)))
    entries = _entries(value)
    by_uuid = entries[0].startswith("GPU-")
    chosen: list[int] = []
    for entry in entries:
        position = _by_uuid(entry, uuids) if by_uuid else _by_index(entry, len(uuids))
        if position is None:
            break
        if position in chosen:
            return []
        chosen.append(position)
    return chosen


def cuda_visible_mig(value: str | None) -> str | None:
    """The MIG instance that the variable names. A process uses only the first."""
    first = _entries(value or "")[0]
    return first if first.startswith("MIG-") else None


def rocm_visible(env: Mapping[str, str], uuids: Sequence[str]) -> list[int]:
    """Positions in `uuids`, which is in HIP's order. ROCR filters first, and HIP indexes what remains."""
    chosen = list(range(len(uuids)))
    for value in (env.get("ROCR_VISIBLE_DEVICES"), env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))):
        if value is None:
            continue
        remaining, chosen = chosen, []
        for entry in _entries(value):
            names = [uuids[position] for position in remaining]
            position = _by_uuid(entry, names) if entry.startswith("GPU-") else _by_index(entry, len(names))
            if position is None or remaining[position] in chosen:
                break
            chosen.append(remaining[position])
    return chosen


def _entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",")]


def _by_index(entry: str, count: int) -> int | None:
    digits = _LEADING_INTEGER.match(entry)
    return int(digits[0]) if digits and 0 <= int(digits[0]) < count else None


def _by_uuid(prefix: str, uuids: Sequence[str]) -> int | None:
    matches = [position for position, uuid in enumerate(uuids) if uuid.lower().startswith(prefix.lower())]
    return matches[0] if prefix.startswith("GPU-") and len(matches) == 1 else None
