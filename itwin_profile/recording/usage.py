"""The totals that a recording keeps for each phase and each line of code."""

from dataclasses import dataclass
from typing import NamedTuple

LEAST_COVERAGE = 0.9  # of a phase's time; below it, the phase is given no energy


class Usage(NamedTuple):
    """One GPU's energy and busy time, each with the seconds that it covers."""

    energy_J: float = 0.0
    energy_covered_s: float = 0.0
    busy_s: float = 0.0
    busy_covered_s: float = 0.0

    def plus(self, other: "Usage", sign: int = 1) -> "Usage":
        return Usage(*(own + sign * theirs for own, theirs in zip(self, other, strict=True)))


@dataclass
class SiteTotals:
    """The training thread's time at one place in the code."""

    seconds: float = 0.0
    idle_s: float = 0.0  # in sensor windows that were idle throughout
    mixed_s: float = 0.0  # in windows that were partly idle,
    mixed_idle_s: float = 0.0  # and the same weighted by how idle they were
    power_readings: int = 0  # instantaneous readings taken while the thread was here, in such windows
    power_sum_W: float = 0.0
