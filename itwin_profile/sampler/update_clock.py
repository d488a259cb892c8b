"""Learns when a GPU's energy counter updates, to read it just afterwards and date it correctly.

A counter that moves every 100 ms is up to 100 ms old when read. Dated by the reading, a steady load
would seem to swing by 10% from second to second, and a one-second phase would be as far off.
"""

import math

READ_PERIOD_S = 0.1
_POLL_S = 0.004  # between readings while waiting for an update
_WIDEST_BRACKET_S = 0.03
_SHORTEST_PERIOD_S = 0.04  # A faster counter is as good as continuous.
_LONGEST_SEARCH_S = 1.2
_SEARCH_AGAIN_S = 60.0
_MOST_UPDATES_UNCHECKED = 50


class UpdateClock:
    """An update is bracketed when one reading misses it and the next, soon after, has it."""

    def __init__(self, now: float) -> None:
        self.period_s: float | None = None
        self._read_at = self._updated_at = now
        self._search(now)

    @property
    def is_searching(self) -> bool:
        return self.period_s is None and self._search_from <= self._read_at < self._search_until

    def observe(self, now: float, has_changed: bool | None) -> float:
        """Note a reading (None: it had no counter), and return the instant for which it stands."""
        previous, self._read_at = self._read_at, now
        if not has_changed:
            is_overdue = self.period_s is not None and now > self._updated_at + 2.5 * self.period_s
            if has_changed is None or is_overdue:
                self._give_up(now, retry_s=1.0 if has_changed is None else _SEARCH_AGAIN_S)
            elif self.period_s is None and now >= self._search_until:
                self._give_up(now)
            return now
        is_bracketed = now - previous <= _WIDEST_BRACKET_S
        middle = (previous + now) / 2
        if self.period_s is not None:
            self._updated_at = (
                self._follow(middle, self.period_s) if is_bracketed else self._predict(now, self.period_s)
            )
        elif self.is_searching:
            self._updated_at = middle
            self._learn(middle if is_bracketed else None)
        else:
            self._updated_at = now
            if now >= self._search_until:
                self._give_up(now)
        return self._updated_at

    def next_read_at(self) -> float:
        if self.period_s is None:
            return self._read_at + (_POLL_S if self.is_searching else READ_PERIOD_S)
        due = self._updated_at + self.period_s * max(round(READ_PERIOD_S / self.period_s), 1)
        # Now and then come early, to bracket the update again: the GPU's clock is not ours.
        due += -self._lead_s if self._unchecked >= self._check_every else _POLL_S
        return min(max(due, self._read_at + _POLL_S), self._read_at + 1.2 * READ_PERIOD_S)

    def _search(self, at: float) -> None:
        self.period_s = None
        self._search_from, self._search_until = at, at + _LONGEST_SEARCH_S
        self._anchor: float | None = None

    def _give_up(self, now: float, retry_s: float = _SEARCH_AGAIN_S) -> None:
        self._search(now + retry_s)

    def _learn(self, bracketed_at: float | None) -> None:
        if bracketed_at is None or self._anchor is None:
            self._anchor = bracketed_at
        elif bracketed_at - self._anchor < _SHORTEST_PERIOD_S:
            self._give_up(bracketed_at)
        else:
            self._first_anchor, self._updates = self._anchor, 0
            self._check_every = 1
            self._follow(bracketed_at, bracketed_at - self._anchor)

    def _follow(self, bracketed_at: float, period_s: float) -> float:
        assert self._anchor is not None
        self._updates += max(round((bracketed_at - self._anchor) / period_s), 1)
        self.period_s = (bracketed_at - self._first_anchor) / self._updates
        self._anchor = bracketed_at
        self._unchecked, self._lead_s = 0, _POLL_S
        self._check_every = min(2 * self._check_every, _MOST_UPDATES_UNCHECKED)
        return bracketed_at

    def _predict(self, now: float, period_s: float) -> float:
        self._unchecked += 1
        if periods := math.floor((now - self._updated_at) / period_s):
            return self._updated_at + periods * period_s
        self._lead_s = min(2 * self._lead_s, period_s / 2)  # It came even earlier than we did.
        return now
