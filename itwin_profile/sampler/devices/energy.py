"""A GPU's cumulative energy over time: from the counter where it can be trusted, and else from integrated power."""

import math
from bisect import bisect_left
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

_STUCK_AFTER_S = 1.3  # Some counters update only once a second.
_MIN_UPDATE_S = 0.1
_MAX_FINE_SEGMENT_S = 0.35
_FINE_POWER_NOISE = 0.04  # A fine segment's ends are dated to a few milliseconds.
_IMPOSSIBLE_W = 3000.0
_POWER_LAG_S = 0.55  # of a sensor that gives the mean of the last second


class EnergyTotals(NamedTuple):
    """The cumulative figures of an `EnergyMeter` at one instant."""

    at: float
    energy_J: float = 0.0
    covered_s: float = 0.0
    integrated_s: float = 0.0
    counter_J: float | None = None
    power_W: float | None = None
    # What the counter gained across gaps. It counts in the two totals above, but belongs to no interval or phase.
    bridged_J: float = 0.0
    bridged_s: float = 0.0
    date_error_s: float = 0.0  # how far from `at` the counter's value may have been made


class EnergyMeter:
    """Builds the curve of cumulative energy from dated readings. Time with no usable reading stays uncovered.

    `resume` is an earlier reading of the same counter, from which the counter bridges the gap.
    """

    def __init__(
        self,
        on_incident: Callable[[str, str], None],
        power_limit_W: float | None = None,
        resume: EnergyTotals | None = None,
        max_pause_s: float = 1.3,
    ) -> None:
        self._on_incident = on_incident
        self._impossible_W = max(_IMPOSSIBLE_W, 3 * (power_limit_W or 0))
        self._max_pause_s = max_pause_s
        self._knots = [resume] if resume else []
        self._is_counter_trusted = True
        self._is_stuck = False
        self._power: tuple[float, float] | None = None  # the last reading, and when
        self._pending_J = self._pending_s = 0.0  # integrated since the last knot
        self._read_at = resume.at if resume else math.inf
        self._has_gap = False  # since the last knot
        self.date_error_s = 0.0  # of the readings that are added from now on

    @property
    def settled_until(self) -> float:
        return self._knots[-1].at if self._knots else 0.0

    def add(self, at: float, counter_J: float | None, power_W: float | None) -> None:
        """Add both sensors' readings, of which None has failed."""
        self._integrate(at, power_W)
        if counter_J is None and power_W is None:
            return
        self._note_reading(at)
        if not self._knots:
            self._knots.append(EnergyTotals(at, counter_J=counter_J, power_W=power_W, date_error_s=self.date_error_s))
            return
        last = self._knots[-1]
        if at <= last.at:
            return
        if counter_J is None or last.counter_J is None:
            self._commit_integral(at, counter_J, power_W)
        elif counter_J == last.counter_J:
            if self._pending_J and not self._is_stuck and at - last.at > _STUCK_AFTER_S:
                self._is_stuck, self._is_counter_trusted = True, False
                self._on_incident("counter_stuck", "the energy counter stands still; integrating power instead")
            if self._is_stuck:
                self._commit_integral(at, counter_J, power_W)
        else:
            self._add_change(last, at, counter_J, power_W)

    def add_power(self, at: float, power_W: float | None) -> None:
        """Add a reading of power from between two reads of the counter."""
        if not self._knots or self._knots[-1].counter_J is None:
            self.add(at, None, power_W)
            return
        self._integrate(at, power_W)
        if power_W is not None:
            self._note_reading(at)

    def close(self) -> None:
        """Stop waiting for the counter, and integrate what has come since it last moved."""
        if self._pending_s and self._power and self._power[0] > self.settled_until:
            self._commit_integral(self._power[0], self._knots[-1].counter_J, self._power[1])

    def totals_at(self, at: float) -> EnergyTotals | None:
        """Interpolated, and held at the ends of the curve."""
        knots, index = self._knots, self._index(at)
        if index in (0, len(knots)):
            return knots[min(index, len(knots) - 1)] if knots else None
        left, right = knots[index - 1], knots[index]
        share = (at - left.at) / (right.at - left.at)
        energy_share = self._energy_share(index, share)
        added_J = (right.energy_J - left.energy_J) * energy_share
        is_counted = left.counter_J is not None and right.integrated_s == left.integrated_s
        return EnergyTotals(
            at,
            left.energy_J + added_J,
            left.covered_s + (right.covered_s - left.covered_s) * share,
            left.integrated_s + (right.integrated_s - left.integrated_s) * share,
            (left.counter_J or 0) + added_J if is_counted else None,
            bridged_J=left.bridged_J + (right.bridged_J - left.bridged_J) * energy_share,
            bridged_s=left.bridged_s + (right.bridged_s - left.bridged_s) * share,
            date_error_s=left.date_error_s + (right.date_error_s - left.date_error_s) * share,
        )

    def cut_error_J(self, at: float) -> float:
        """About how much energy a cut of the curve at `at` may put on the wrong side. Infinite in a gap."""
        knots, index = self._knots, self._index(at)
        if index in (0, len(knots)):
            nearest = min(index, len(knots) - 1)
            if not knots or (distance_s := abs(at - knots[nearest].at)) > _MAX_FINE_SEGMENT_S:
                return math.inf
            return distance_s * (self._mean_power_W(max(nearest, 1)) or 0.0)
        left, right = knots[index - 1], knots[index]
        distance_s = min(at - left.at, right.at - at)
        uncovered_s = right.at - left.at - (right.covered_s - left.covered_s)
        if right.bridged_s > left.bridged_s or uncovered_s > _MAX_FINE_SEGMENT_S:
            beside_W = self._mean_power_W(index + (1 if right.at - at == distance_s else -1))
            return math.inf if distance_s > _MIN_UPDATE_S else distance_s * (beside_W or 0.0)
        if right.integrated_s > left.integrated_s:
            distance_s += _POWER_LAG_S
        elif self._is_fine(index) or self._is_just_before_fine(index, at):
            return 0.0
        nearby = range(min(self._index(at - 1), index - 1), max(self._index(at + 1), index + 1) + 1)
        powers_W = [power_W for knot in nearby if (power_W := self._mean_power_W(knot)) is not None]
        if not powers_W:
            return math.inf
        return max(distance_s * (max(powers_W) - min(powers_W)), self._hidden_pause_J(index, at))

    def power_near_W(self, at: float) -> float:
        """The higher of the power at `at` and just before it. A reading that is misdated moves energy at this rate."""
        index = min(max(self._index(at), 1), len(self._knots) - 1)
        return max(self._mean_power_W(index) or 0.0, self._mean_power_W(index - 1) or 0.0)

    def forget_before(self, at: float) -> None:
        del self._knots[: max(self._index(at) - 1, 0)]

    def _index(self, at: float) -> int:
        return bisect_left(self._knots, at, key=lambda knot: knot.at)

    def _energy_share(self, index: int, time_share: float) -> float:
        """Phases end where the load changes, so each side of the cut is weighted by the power on that side."""
        knots = self._knots
        if not self._is_fine(index):
            return self._coarse_energy_share(index, time_share)
        before_W = self._mean_power_W(index - 1) or knots[index - 1].power_W
        after_W = self._mean_power_W(index + 1) or knots[index].power_W
        if not before_W or not after_W:
            return time_share
        return before_W * time_share / (before_W * time_share + after_W * (1 - time_share))

    def _coarse_energy_share(self, index: int, time_share: float) -> float:
        """Just before the end of a long segment, the rest of it has the power of the fine segment that follows."""
        left, right = self._knots[index - 1], self._knots[index]
        rest_s, added_J = (1 - time_share) * (right.at - left.at), right.energy_J - left.energy_J
        after_W = self._mean_power_W(index + 1)
        if not self._is_just_before_fine(index, right.at - rest_s) or added_J <= 0 or not after_W:
            return time_share
        return max(1 - after_W * rest_s / added_J, 0.0)

    def _hidden_pause_J(self, index: int, at: float) -> float:
        """A long segment with less power than the fine ones near it holds a pause, which may lie all on one side."""
        knots, mean_W = self._knots, self._mean_power_W(index) or 0.0
        fine_W = [
            power_W
            for knot in range(self._index(knots[index - 1].at - 1), self._index(knots[index].at + 1) + 1)
            if (power_W := self._mean_power_W(knot)) and self._is_fine(knot)
        ]
        near_s, far_s = sorted((at - knots[index - 1].at, knots[index].at - at))
        shortfall_W = median(fine_W or [0.0]) - mean_W
        return min(near_s * mean_W, far_s * shortfall_W) if shortfall_W > _FINE_POWER_NOISE * mean_W else 0.0

    def _is_fine(self, index: int) -> bool:
        """Whether a short segment ends at the knot `index`."""
        knots = self._knots
        return 0 < index < len(knots) and knots[index].at - knots[index - 1].at <= _MAX_FINE_SEGMENT_S

    def _is_just_before_fine(self, index: int, at: float) -> bool:
        return self._is_fine(index + 1) and self._knots[index].at - at <= _MIN_UPDATE_S

    def _mean_power_W(self, index: int) -> float | None:
        if not 0 < index < len(self._knots):
            return None
        left, right = self._knots[index - 1], self._knots[index]
        covered_s = right.covered_s - left.covered_s
        return (right.energy_J - left.energy_J) / covered_s if covered_s > 0 else None

    def _note_reading(self, at: float) -> None:
        self._has_gap |= at - self._read_at > self._max_pause_s
        self._read_at = at

    def _integrate(self, at: float, power_W: float | None) -> None:
        if self._power and at <= self._power[0]:
            return
        if power_W is not None and self._power and at - self._power[0] <= self._max_pause_s:
            self._pending_s += at - self._power[0]
            self._pending_J += (power_W + self._power[1]) / 2 * (at - self._power[0])
        self._power = None if power_W is None else (at, power_W)

    def _add_change(self, last: EnergyTotals, at: float, counter_J: float, power_W: float | None) -> None:
        added_J, seconds = counter_J - (last.counter_J or 0), at - last.at
        is_plausible = 0 < added_J <= self._impossible_W * max(seconds, _MIN_UPDATE_S)
        if is_plausible and self._is_counter_trusted:
            if self._has_gap:
                last = last._replace(bridged_J=last.bridged_J + added_J, bridged_s=last.bridged_s + seconds)
            self._commit(last._replace(at=at, counter_J=counter_J, power_W=power_W), added_J, seconds)
        else:
            if added_J < 0 and self._is_counter_trusted:
                self._on_incident("counter_reset", "the energy counter went back; integrated power for that interval")
            elif self._is_counter_trusted:
                self._on_incident("counter_jump", "the energy counter jumped; integrated power for that interval")
            self._commit_integral(at, counter_J, power_W)
        # A counter that has slipped may slip back with its next update.
        self._is_counter_trusted, self._is_stuck = is_plausible, False

    def _commit_integral(self, at: float, counter_J: float | None, power_W: float | None) -> None:
        last, added_J, seconds = self._knots[-1], self._pending_J, self._pending_s
        last = last._replace(at=at, integrated_s=last.integrated_s + seconds, counter_J=counter_J, power_W=power_W)
        if self._has_gap:  # It was drawn on one side of the gap, and must not be spread across it.
            last = last._replace(bridged_J=last.bridged_J + added_J, bridged_s=last.bridged_s + seconds)
        self._commit(last, added_J, seconds)

    def _commit(self, knot: EnergyTotals, added_J: float, seconds: float) -> None:
        knot = knot._replace(energy_J=knot.energy_J + added_J, covered_s=knot.covered_s + seconds)
        self._knots.append(knot._replace(date_error_s=self.date_error_s))
        self._pending_J = self._pending_s = 0.0
        self._has_gap = False
