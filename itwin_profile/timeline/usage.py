"""`Usage`, the answer to "what did the GPUs do in this span", and the subtraction of two cuts that gives it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from itwin_profile.common.arithmetic import ratio
from itwin_profile.recording.cuts import Cut

MIN_COVERAGE = 0.9  # A figure that covers less of its span does not stand for the span.
MAX_ERROR = 0.05  # of a span's energy, which is also about how far a card's own gain may be off


class Usage(NamedTuple):
    """What some GPUs did in some time. Every field adds up, over GPUs and over spans.

    Work, waiting, idle and unmeasured time add up to `gpu_s`.
    """

    gpu_s: float = 0.0
    busy_s: float = 0.0  # work and waiting
    busy_covered_s: float = 0.0  # the time for which there is a utilisation
    waiting_s: float = 0.0  # in which a GPU read as busy but drew about its idle power
    sensor_s: float = 0.0  # like `gpu_s`, but GPUs that share a power sensor count as one
    energy_J: float = 0.0
    energy_covered_s: float = 0.0
    integrated_s: float = 0.0  # the part of the covered time whose energy came from power, and not the counter
    error_J: float = 0.0  # how much energy may belong to the neighbouring spans, or be missing in them

    @property
    def work_s(self) -> float:
        return max(self.busy_s - self.waiting_s, 0.0)

    @property
    def idle_s(self) -> float:
        return max(self.busy_covered_s - self.busy_s, 0.0)

    @property
    def unmeasured_s(self) -> float:
        return max(self.gpu_s - self.busy_covered_s, 0.0)

    @property
    def energy_coverage(self) -> float:
        return min(ratio(self.energy_covered_s, self.sensor_s) or 0.0, 1.0)

    @property
    def busy_coverage(self) -> float:
        return min(ratio(self.busy_covered_s, self.gpu_s) or 0.0, 1.0)

    @property
    def busy_percent(self) -> float | None:
        """Of the time that was measured, however little that is."""
        return ratio(100 * self.busy_s, self.busy_covered_s)

    @property
    def is_energy_certain(self) -> bool:
        """Whether the readings tell the energy of the covered time from that of its neighbours."""
        return self.energy_covered_s > 0 and self.error_J <= MAX_ERROR * self.energy_J

    @property
    def span_energy_J(self) -> float | None:
        """The energy, if it stands for the whole span."""
        return self.energy_J if self.is_energy_certain and self.energy_coverage >= 1 - MAX_ERROR else None

    @property
    def span_busy_percent(self) -> float | None:
        """The utilisation, if it stands for the whole span."""
        return self.busy_percent if self.busy_coverage >= MIN_COVERAGE else None

    def energy_range_J(self, max_power_W: float) -> tuple[float, float]:
        """The least and the most that the readings allow, if no sensor drew more than `max_power_W`."""
        uncovered_s = max(self.sensor_s - self.energy_covered_s, 0.0)
        error_J = self.error_J + MAX_ERROR * self.energy_J  # Even a sharp cut divides one update of the sensor.
        return max(self.energy_J - error_J, 0.0), self.energy_J + error_J + uncovered_s * max_power_W

    def without_energy(self) -> "Usage":
        return Usage(self.gpu_s, self.busy_s, self.busy_covered_s, self.waiting_s)

    def energy_alone(self) -> "Usage":
        return self._replace(gpu_s=0.0, busy_s=0.0, busy_covered_s=0.0, waiting_s=0.0)


def add_up(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))


def between(start: Cut, end: Cut, seconds: float) -> Usage:
    """One GPU's usage between two cuts that are `seconds` apart."""
    energy_J = max(end.energy_J - start.energy_J, 0.0)
    usage = Usage(
        gpu_s=seconds,
        busy_s=max(end.busy_s - start.busy_s, 0.0),
        busy_covered_s=max(end.busy_covered_s - start.busy_covered_s, 0.0),
        sensor_s=seconds,
        energy_J=energy_J,
        energy_covered_s=max(end.energy_covered_s - start.energy_covered_s, 0.0),
        integrated_s=max(end.integrated_s - start.integrated_s, 0.0),
        # The two ends are dated independently, and errors in the same direction cancel.
        error_J=start.error_J + end.error_J + math.hypot(start.date_error_J, end.date_error_J),
    )
    return within_resolution(usage, end.shortest_energy_s, end.shortest_busy_s)


def within_resolution(usage: Usage, shortest_energy_s: float, shortest_busy_s: float) -> Usage:
    """One GPU's usage, less what its sensors are too slow to tell of so short a span."""
    if usage.gpu_s < shortest_busy_s:
        usage = usage._replace(busy_s=0.0, busy_covered_s=0.0)
    if usage.gpu_s < shortest_energy_s:
        usage = usage._replace(energy_J=0.0, energy_covered_s=0.0, integrated_s=0.0, error_J=0.0)
    return usage
