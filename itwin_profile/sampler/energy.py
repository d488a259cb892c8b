"""Energy accounting: the counter where it can be trusted, integrated power where it cannot."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

_STUCK_AFTER_S = 1.2  # Some counters update only once a second.
_SHORTEST_UPDATE_S = 0.1
_IMPOSSIBLE_W = 3000.0


class Totals(NamedTuple):
    """Where the account stood at an instant."""

    at: float
    energy_J: float = 0.0
    covered_s: float = 0.0
    integrated_s: float = 0.0
    counter_J: float | None = None
    power_W: float | None = None


class EnergyMeter:
    """Builds the curve of cumulative energy from readings. Time with no usable reading stays uncovered.

    `resume` is an earlier reading of the same counter, from which the counter bridges the gap.
    """

    def __init__(
        self,
        on_incident: Callable[[str, str], None],
        power_limit_W: float | None = None,
        resume: Totals | None = None,
        longest_gap_s: float = 2.0,
    ) -> None:
        self._on_incident = on_incident
        self._impossible_W = max(_IMPOSSIBLE_W, 3 * (power_limit_W or 0))
        self._longest_gap_s = longest_gap_s
        self._knots = [resume] if resume else []
        self._is_counter_trusted = True
        self._is_stuck = False
        self._power: tuple[float, float] | None = None  # the last reading, and when
        self._pending_J = self._pending_s = 0.0  # integrated since the last knot

    @property
    def settled_until(self) -> float:
        return self._knots[-1].at if self._knots else 0.0

    def add(self, at: float, counter_J: float | None, power_W: float | None) -> None:
        self._integrate(at, power_W)
        if counter_J is None and power_W is None:
            return
        if not self._knots:
            self._knots.append(Totals(at, counter_J=counter_J, power_W=power_W))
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

    def date_first_reading(self, period_s: float) -> None:
        """Once the counter's period is known, so is the age that the first reading had."""
        if len(self._knots) > 1 and self._knots[1].covered_s and not self._knots[1].integrated_s:
            first, second = self._knots[:2]
            if (earlier_s := period_s - (second.at - first.at)) > 0:
                self._knots[0] = first._replace(at=first.at - earlier_s, covered_s=first.covered_s - earlier_s)

    def settle(self) -> None:
        """The call is over: do not wait for the counter any longer."""
        if self._pending_s and self._power and self._power[0] > self.settled_until:
            self._commit_integral(self._power[0], self._knots[-1].counter_J, self._power[1])

    def totals_at(self, at: float) -> Totals | None:
        """Interpolated, and held at the ends of the curve."""
        knots = self._knots
        index = bisect_left(knots, at, key=lambda knot: knot.at)
        if index in (0, len(knots)):
            return knots[min(index, len(knots) - 1)] if knots else None
        left, right = knots[index - 1], knots[index]
        share = (at - left.at) / (right.at - left.at)
        added_J = (right.energy_J - left.energy_J) * self._energy_share(index, share)
        is_counted = left.counter_J is not None and right.integrated_s == left.integrated_s
        return Totals(
            at,
            left.energy_J + added_J,
            left.covered_s + (right.covered_s - left.covered_s) * share,
            left.integrated_s + (right.integrated_s - left.integrated_s) * share,
            (left.counter_J or 0) + added_J if is_counted else None,
        )

    def forget_before(self, at: float) -> None:
        del self._knots[: max(bisect_left(self._knots, at, key=lambda knot: knot.at) - 1, 0)]

    def _energy_share(self, index: int, time_share: float) -> float:
        """Phases end where the load changes, so each side of the cut is weighted by the power on that side."""
        knots = self._knots
        if knots[index].at - knots[index - 1].at > 3 * _SHORTEST_UPDATE_S:
            return time_share
        before_W = self._mean_power_W(index - 1) or knots[index - 1].power_W
        after_W = self._mean_power_W(index + 1) or knots[index].power_W
        if not before_W or not after_W:
            return time_share
        return before_W * time_share / (before_W * time_share + after_W * (1 - time_share))

    def _mean_power_W(self, index: int) -> float | None:
        if not 0 < index < len(self._knots):
            return None
        left, right = self._knots[index - 1], self._knots[index]
        covered_s = right.covered_s - left.covered_s
        return (right.energy_J - left.energy_J) / covered_s if covered_s > 0 else None

    def _integrate(self, at: float, power_W: float | None) -> None:
        if self._power and at <= self._power[0]:
            return
        if power_W is not None and self._power and at - self._power[0] <= self._longest_gap_s:
            self._pending_s += at - self._power[0]
            self._pending_J += (power_W + self._power[1]) / 2 * (at - self._power[0])
        self._power = None if power_W is None else (at, power_W)

    def _add_change(self, last: Totals, at: float, counter_J: float, power_W: float | None) -> None:
        added_J, seconds = counter_J - (last.counter_J or 0), at - last.at
        is_plausible = 0 < added_J <= self._impossible_W * max(seconds, _SHORTEST_UPDATE_S)
        if is_plausible and self._is_counter_trusted:
            self._commit(
                Totals(at, last.energy_J + added_J, last.covered_s + seconds, last.integrated_s, counter_J, power_W)
            )
        else:
            if added_J < 0 and self._is_counter_trusted:
                self._on_incident("counter_reset", "the energy counter went back; integrated power for that interval")
            elif self._is_counter_trusted:
                self._on_incident("counter_jump", "the energy counter jumped; integrated power for that interval")
            self._commit_integral(at, counter_J, power_W)
        # A counter that has slipped may slip back with its next update.
        self._is_counter_trusted, self._is_stuck = is_plausible, False

    def _commit_integral(self, at: float, counter_J: float | None, power_W: float | None) -> None:
        last, seconds = self._knots[-1], self._pending_s
        energy_J = last.energy_J + self._pending_J
        self._commit(Totals(at, energy_J, last.covered_s + seconds, last.integrated_s + seconds, counter_J, power_W))

    def _commit(self, knot: Totals) -> None:
        self._knots.append(knot)
        self._pending_J = self._pending_s = 0.0
