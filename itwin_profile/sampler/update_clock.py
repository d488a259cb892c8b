"""Learns when a GPU's energy counter updates, to read it just afterwards and date it correctly.

A counter that moves every 100 ms is up to 100 ms old when read. Dated by the reading, a steady load
would seem to swing by 10% from second to second, and a one-second phase would be as far off.
"""

import math

READ_PERIOD_S = 0.1
_POLL_S = 0.004  # between readings while waiting for an update
_WIDEST_BRACKET_S = 0.025
_SHORTEST_PERIOD_S = 0.04  # A faster counter is as good as continuous.
_LONGEST_SEARCH_S = 1.2
_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 120.0
_MOST_UPDATES_UNCHECKED = 50


class UpdateClock:
    """An update is bracketed when one reading misses it and the next, soon after, has it."""

    def __init__(self, now: float) -> None:
        self.period_s: float | None = None
        self._read_at = self._updated_at = now
        self._retry_s = _FIRST_RETRY_S
        self._lead_s = 2 * _POLL_S  # how early a check comes
        self._search(now)

    @property
    def is_searching(self) -> bool:
        return self.period_s is None and self._search_from <= self._read_at

    def observe(self, now: float, has_changed: bool | None) -> float:
        """Note a reading (None: it had no counter), and return the instant for which it stands."""
        previous, self._read_at = self._read_at, now
        if has_changed is None:
            self._search(now + _FIRST_RETRY_S)
        elif has_changed:
            self._updated_at = self._date(previous, now)
        elif self.period_s is not None and previous > self._updated_at + 2.5 * self.period_s:
            self._give_up(now)
        if self.is_searching and now > self._search_from + _LONGEST_SEARCH_S:
            self._give_up(now)
        return self._updated_at if has_changed else now

    def next_read_at(self) -> float:
        if self.period_s is None:
            return self._read_at + (_POLL_S if self.is_searching else READ_PERIOD_S)
        due = self._updated_at + self.period_s * max(round(READ_PERIOD_S / self.period_s), 1)
        # Now and then come early, to bracket the update again: the GPU's clock is not ours.
        due += -self._lead_s if self._is_check_due else _POLL_S
        return min(max(due, self._read_at + _POLL_S), self._read_at + 1.2 * READ_PERIOD_S)

    @property
    def _is_check_due(self) -> bool:
        # The longer the period has been measured, the further ahead it can be trusted.
        return self._unchecked >= min(self._updates // 3, _MOST_UPDATES_UNCHECKED)

    def _search(self, at: float) -> None:
        self.period_s, self._search_from = None, at
        self._first_bracket: float | None = None
        self._updates = 0  # from the first bracket to the last
        self._unchecked = 0  # since the last

    def _give_up(self, now: float) -> None:
        self._search(now + self._retry_s)
        self._retry_s = min(4 * self._retry_s, _LONGEST_RETRY_S)

    def _date(self, previous: float, now: float) -> float:
        """When the update between two readings happened."""
        if self.period_s is None and not self.is_searching:
            return now
        if now - previous <= _WIDEST_BRACKET_S:
            self._bracket((previous + now) / 2)
            return (previous + now) / 2
        if self.period_s is None:
            self._unchecked += 1
            if now - previous > READ_PERIOD_S:  # It may hide two updates, and the count would be wrong.
                self._first_bracket = None
            return (previous + now) / 2
        if self._is_check_due:  # The update came even earlier than we did.
            self._lead_s = min(3 * self._lead_s, 0.8 * self.period_s)
        self._unchecked += 1
        periods = math.floor((now - self._updated_at) / self.period_s)
        return max(self._updated_at + periods * self.period_s, previous) if periods else now

    def _bracket(self, at: float) -> None:
        updates = self._unchecked + 1.0 if self.period_s is None else (at - self._last_bracket) / self.period_s
        if self._first_bracket is None or abs(updates - round(updates)) > 0.35 or not round(updates):
            self._search(min(self._search_from, at) if self.period_s is None else at)  # The rhythm is not ours.
            self._first_bracket = at
        else:
            self._updates += round(updates)
            self.period_s = (at - self._first_bracket) / self._updates
            if self.period_s < _SHORTEST_PERIOD_S:
                self._give_up(at)
        self._last_bracket: float = at
        self._unchecked, self._lead_s = 0, 2 * _POLL_S
