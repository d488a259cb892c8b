"""The energy of a whole node, where any user may read it."""

import re
import time
from contextlib import suppress
from pathlib import Path

SYS = Path("/sys")
_GRACE_MODULE = re.compile(r"Module Power Socket \d+")  # its CPU, GPU and memory
_MAX_GAP_S = 30.0  # Over a longer one, a power reading would be a guess.


class NodeMeter:
    """Cray's `pm_counters` has a counter. Grace's hwmon has each module's mean power, which is integrated."""

    def __init__(self, root: Path = SYS) -> None:
        self._counter, self._powers = root / "cray/pm_counters/energy", _module_powers(root)
        self._last_J = _number(self._counter)
        self.source = "pm_counters" if self._last_J is not None else "Grace modules" if self._powers else None
        self.energy_J: float | None = 0.0 if self.source else None  # since it was made; None once a part is missing
        self._read_at = time.monotonic()

    def read(self) -> None:
        if self.energy_J is None:
            return
        now = time.monotonic()
        if self._last_J is not None:
            if (counter_J := _number(self._counter)) is not None:  # The next reading makes up for one that fails.
                self.energy_J = self.energy_J + counter_J - self._last_J if counter_J >= self._last_J else None
                self._last_J = counter_J
        elif now - self._read_at > _MAX_GAP_S:
            self.energy_J = None
        elif None not in (powers_uW := list(map(_number, self._powers))):
            self.energy_J += sum(filter(None, powers_uW)) / 1e6 * (now - self._read_at)
            self._read_at = now


def _module_powers(root: Path) -> list[Path]:
    powers = []
    for label in root.glob("class/hwmon/hwmon*/device/power1_oem_info"):
        with suppress(OSError):
            if _GRACE_MODULE.match(label.read_text(errors="replace")):
                powers.append(label.with_name("power1_average"))
    return powers


def _number(path: Path) -> float | None:
    with suppress(OSError, ValueError, IndexError):
        return float(path.read_bytes().split()[0])
    return None
