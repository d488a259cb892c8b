"""Learns when a sensor updates, so that it can be read just afterwards and each value dated correctly.

A counter that moves every 100 ms is up to 100 ms old when it is read. Dated by the read, a steady load would seem to
swing by 10% from second to second, and a one-second phase would be as far off.
"""

import math
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

MIN_PERIOD_S = 0.015  # A faster sensor is as good as continuous.
MAX_PERIOD_S = 1.2
_JITTER_S = 0.003  # how far an update may stray from its beat; on a real A100, one in twenty strays further
_MAX_FITS = 24
_HITS_TO_LOCK = 3
_HITS_TO_TRUST = 8
_MAX_HITS = 24
_MISS_PENALTY = 4
_PRECISION_S = 0.012
_SEARCH_STEP_S = 0.01
_FIRST_RETRY_S = 2.0
_MAX_RETRY_S = 300.0


class Window(NamedTuple):
    """The time within which something is known to happen."""

    earliest: float
    latest: float

    @property
    def seconds(self) -> float:
        return self.latest - self.earliest

    @property
    def middle(self) -> float:
        return (self.earliest + self.latest) / 2

    def overlap(self, other: "Window") -> "Window":
        """Its `seconds` are negative if the two do not overlap."""
        return Window(max(self.earliest, other.earliest), min(self.latest, other.latest))


class _Fit(NamedTuple):
    """One explanation of the changes seen so far: `updates` equal periods lie between `first` and `last`."""

    period: Window
    first: Window
    last: Window
    updates: int = 0
    hits: int = 0  # changes that could have refuted it

    def predict(self, updates: int) -> Window:
        shortest_s, longest_s = self.period if updates >= 0 else self.period[::-1]
        return Window(self.last.earliest + updates * shortest_s, self.last.latest + updates * longest_s)

    def explain(self, change: Window) -> Iterator["_Fit"]:
        """The fit after `change`, once for each number of periods that may have passed, the fewest first."""
        fewest = max(math.ceil((change.earliest - self.last.latest) / self.period.latest), 1)
        most = math.floor((change.latest - self.last.earliest) / self.period.earliest)
        for passed in range(fewest, min(most + 1, fewest + _MAX_FITS)):
            last, updates = self.predict(passed).overlap(change), self.updates + passed
            span = Window(last.earliest - self.first.latest, last.latest - self.first.earliest)
            period = self.period.overlap(Window(span.earliest / updates, span.latest / updates))
            if period.seconds >= 0:
                hits = min(self.hits + (change.seconds < 0.8 * period.middle), _MAX_HITS)
                yield _Fit(period, self.first, last, updates, hits)

    def restart(self, change: Window, penalty: int = 0) -> "_Fit":
        """Count from `change` again. The period is kept, with a little room for drift."""
        period = Window(self.period.earliest * 0.999, self.period.latest * 1.001)
        return _Fit(period, change, change, 0, self.hits - penalty)


class UpdateClock:
    """The period and phase of one sensor's updates, found from the reads between which its value changed.

    A value may also stay the same through an update, so only changes count. Every period that they allow is kept,
    and the longest stands for the sensor. After a change, an unlocked clock asks for dense reads for `search_s`.
    """

    def __init__(self, search_s: float) -> None:
        self.period_s: float | None = None  # once the clock has locked
        self.confirmed_period_s: float | None = None  # once it has held for many updates
        self._search_s = search_s
        self._fits: list[_Fit] = []  # the longest period first
        self._locked_fit: _Fit | None = None
        self._trusted_fit: _Fit | None = None
        self._changes: deque[Window] = deque(maxlen=32)
        self._read_at = self._search_from = self._search_until = self._next_search_at = -math.inf
        self._retry_s, self._max_period_s = _FIRST_RETRY_S, MAX_PERIOD_S
        self._checked_at = -math.inf  # when a change was last seen between two close reads

    @property
    def likely_period_s(self) -> float | None:
        """The best guess, which needs only two changes."""
        has_guess = self._fits and (self._fits[0].updates or self._fits[0].hits)
        return self.period_s or self.confirmed_period_s or (self._fits[0].period.middle if has_guess else None)

    @property
    def is_searching(self) -> bool:
        return self._read_at < self._search_until and self._trusted_fit is None

    def search(self, now: float) -> None:
        """Ask for dense reads, unless the last search was recent."""
        if now >= self._next_search_at:
            self._search_from, self._search_until = now, now + self._search_s
            self._next_search_at = self._search_until + self._retry_s
            self._retry_s = min(3 * self._retry_s, _MAX_RETRY_S)

    def observe(self, previous_read_at: float, read_at: float, has_changed: bool) -> None:
        self._read_at = read_at
        if not has_changed:
            return
        if self._changes:
            self._max_period_s = min(self._max_period_s, read_at - self._changes[-1].earliest)
        self._changes.append(Window(previous_read_at, read_at))
        if read_at - previous_read_at < max((self.period_s or 0) / 2, 2 * _PRECISION_S):
            self._checked_at = read_at
        self._add_change(Window(previous_read_at - _JITTER_S, read_at + _JITTER_S))
        self._lock()
        if (fit := self._trusted_fit) is None:
            self.search(read_at)
        elif fit.period.seconds < 0.03 * fit.period.middle:
            self.confirmed_period_s = fit.period.middle

    def last_update(self, read_at: float) -> float | None:
        """When the value that a read returned was made. None while that is not known."""
        if (fit := self._locked_fit) is None:
            return None
        passed = math.floor((read_at - fit.last.middle) / fit.period.middle) + 1
        while not self._has_happened(update := fit.predict(passed), read_at):
            passed -= 1
        return min(update.middle, read_at) if update.seconds < fit.period.middle else None

    def date_error_s(self, read_at: float) -> float:
        """How far `last_update`, or else the read's own time, may be from when the value was made."""
        if (fit := self._trusted_fit) is None or (update := self.next_update(read_at)) is None:
            return self._max_period_s / 2
        is_ambiguous = update.earliest < read_at and update.seconds > 2 * _PRECISION_S
        return fit.period.middle if is_ambiguous else max(update.seconds / 2 - _PRECISION_S, 0.0)

    def next_update(self, after: float) -> Window | None:
        """The first update that is not surely over at `after`. None while that is not known."""
        if (fit := self._locked_fit) is None:
            return None
        update = fit.predict(math.ceil((after - fit.last.latest) / fit.period.latest))
        return update if update.seconds < fit.period.middle else None

    def next_probe(self) -> float:
        """When one more read would improve the estimate, and infinity if none would."""
        now = self._read_at
        if self.is_searching:
            return now + max(_SEARCH_STEP_S, (now - self._search_from) / 50, (self.likely_period_s or 0) / 10)
        fit, update = self._locked_fit, self.next_update(now + _JITTER_S)
        if fit is None or update is None or now - self._changes[-1].latest > 3 * (period_s := fit.period.middle):
            return math.inf
        is_vague = update.seconds > max(_PRECISION_S, period_s / 20)
        if now >= update.earliest - 2 * _JITTER_S:
            return update.latest + _JITTER_S if is_vague or self._is_check_due(fit) else math.inf
        if is_vague:
            return update.middle
        # Reads that follow a wrong fit would never refute it, so now and then one comes just before the update.
        return update.earliest - 2 * _JITTER_S if self._is_check_due(fit) else math.inf

    def _is_check_due(self, fit: _Fit) -> bool:
        return self._read_at - self._checked_at > 2 * fit.hits * max(fit.period.middle, 0.1)

    def _lock(self) -> None:
        """These are asked for many times a reading, and change only with the fits."""
        fit = self._fits[0] if self._fits else None
        if fit is None or fit.hits < _HITS_TO_LOCK or fit.period.seconds >= 0.2 * fit.period.middle:
            self._locked_fit = self._trusted_fit = self.period_s = None
            return
        self._locked_fit, self.period_s = fit, fit.period.middle
        self._trusted_fit = fit if fit.hits >= _HITS_TO_TRUST else None

    def _has_happened(self, update: Window, read_at: float) -> bool:
        if not update.earliest < read_at < update.latest:
            return read_at >= update.latest
        for change in self._changes:
            if change.overlap(update).seconds > 0:
                return change.latest <= read_at
        return self._read_at >= update.latest  # No later read saw it, so this one had it.

    def _add_change(self, change: Window) -> None:
        if self._fits and change.seconds > self._fits[0].period.latest:  # Any fit explains a change that wide.
            return
        if (best := self._trusted_fit) and self._is_fraction_of_period(best):
            self._fits, self.confirmed_period_s = [_Fit(Window(MIN_PERIOD_S, MAX_PERIOD_S), change, change)], None
            self._changes.clear()
            self._changes.append(change)
        elif best:
            self._fits = [self._follow(best, change)]
        else:
            fits = [after for fit in self._fits for after in fit.explain(change)]
            fits.sort(key=lambda fit: -fit.period.middle)
            self._fits = fits[:_MAX_FITS] or [_Fit(Window(MIN_PERIOD_S, MAX_PERIOD_S), change, change)]

    def _is_fraction_of_period(self, fit: _Fit) -> bool:
        """A half or a third of the true period explains every change too, but is never seen between two of them."""
        pairs = list(pairwise(self._changes))[-2 * _HITS_TO_TRUST :]
        if len(pairs) < _HITS_TO_TRUST or any(
            later.earliest - earlier.latest < fit.period.latest for earlier, later in pairs
        ):
            return False
        return math.gcd(*(round((later.middle - earlier.middle) / fit.period.middle) for earlier, later in pairs)) > 1

    def _follow(self, fit: _Fit, change: Window) -> _Fit:
        """A trusted fit survives an update that is out of step, and a long time without changes."""
        fits = list(fit.explain(change))
        fits = [each for each in fits if each.last.seconds > 2 * _JITTER_S] or fits  # Some only touch the change.
        if len(fits) == 1:
            return fits[0]
        if not fits:
            return fit.restart(change, _MISS_PENALTY)
        return fit if self.next_update(change.latest) else fit.restart(change)
