"""Holds a GPU's energy counter against its power sensor, to learn how often the counter can be read, if at all.

On some cards each read makes the counter miss a little energy, for every reader of the board. On others the counter
runs far too slowly. docs/sensors.md has the method.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

MEAN_WINDOW_S = 1.0  # A power reading is either the mean of this long, or instantaneous.
_MIN_BLOCK_S = 0.93
_MAX_BLOCK_S = 5.0
_MAX_BLOCKS = 60
_FAST_READS_PER_S = 1.7
_SEARCH_READS_PER_S = 5.0  # A block with more holds the search for the counter's period.
_TOLERATED_LOSS = 0.015
_MIN_NOISE = 0.02
_MIN_USABLE_RATIO = 0.9
_MIN_BLOCKS_FOR_WINDOW = 5
_SLOW_BLOCKS_PER_TRIAL_BLOCK = 100  # So that trials cost a lossy counter a hundredth of what constant fast reads would.
_MAX_POWER_W = 5000.0


class _Block(NamedTuple):
    """About a second between two reads of the counter, and its energy by each account."""

    seconds: float
    reads: int
    counter_J: float
    mean_power_J: float  # if the power sensor gives the mean of the last second
    instant_power_J: float  # if it is instantaneous


class Agreement(NamedTuple):
    """The counter's energy over the power sensor's."""

    ratio: float
    error: float  # of the ratio, at about two standard deviations
    reads_per_s: float


class CounterCheck:
    """Compares the two sensors in blocks of about a second, apart for slow and for fast reading of the counter."""

    def __init__(self) -> None:
        self.is_usable = True
        self.reads_lower_it: bool | None = None
        self.loss_per_read_s = 0.0
        self.power_window_s: float | None = None  # 0 for an instantaneous sensor
        self._slow: deque[_Block] = deque(maxlen=_MAX_BLOCKS)
        self._fast: deque[_Block] = deque(maxlen=_MAX_BLOCKS)
        self._slow_since_trial = 0
        self._is_trial_failed = False
        self._powers: deque[tuple[float, float]] = deque(maxlen=1000)  # since the block began
        self._start: tuple[float, float] | None = None  # time and counter
        self._last: tuple[float, float] | None = None
        self._reads = 0
        self._dating_error_s = 0.0
        self._used = _Block(0, 0, 0, 0, 0)  # the sum of all blocks in which the counter was in use

    @property
    def has_compared(self) -> bool:
        return bool(self._slow or self._fast)

    @property
    def allows_fast_reads(self) -> bool:
        return self._has_baseline and self.is_usable and not self._is_trial_failed

    @property
    def _has_baseline(self) -> bool:
        """Beside a block that dense reads have lowered, fast reads would seem to do no harm."""
        return bool(self._slow) and self._slow[-1].reads / self._slow[-1].seconds <= _SEARCH_READS_PER_S

    @property
    def slow(self) -> Agreement | None:
        return self._agreement(self._slow)

    @property
    def overall(self) -> Agreement | None:
        """Over the whole time for which the counter has been in use."""
        if not self._used.seconds:
            return None
        blocks = [*self._slow, *self._fast]
        noise = self._noise(blocks, self._reference(blocks))
        error = 2 * noise / math.sqrt(self._used.seconds)
        return Agreement(_ratio([self._used], self._reference(blocks)), error, self._used.reads / self._used.seconds)

    def count_read(self) -> None:
        """Note a read of the counter or of instant power."""
        self._reads += 1

    def add_power(self, at: float, power_W: float | None) -> None:
        if power_W is None:
            self._start = None
        elif not self._powers or at > self._powers[-1][0]:
            self._powers.append((at, power_W))

    def add_counter(self, at: float, counter_J: float | None, dating_error_s: float) -> None:
        last, self._last = self._last, None if counter_J is None else (at, counter_J)
        self._dating_error_s = dating_error_s
        if counter_J is None or last is None or not 0 <= counter_J - last[1] <= _MAX_POWER_W * max(at - last[0], 0.2):
            self._start = None  # A reset or a jump says nothing about the counter's rate.
        if self._start is None:
            self._begin_block()
        elif at - self._start[0] >= _MIN_BLOCK_S:
            self.close_block()

    def close_block(self) -> None:
        """Compare what has come since the last block. A call that is shorter than one ends with this."""
        if self._start and self._last and (block := self._block(*self._start, *self._last)):
            self._judge(block)
        self._begin_block()

    def _begin_block(self) -> None:
        self._start, self._reads = self._last, 0
        while self._start and len(self._powers) > 1 and self._powers[1][0] <= self._start[0]:
            self._powers.popleft()

    def _block(self, start: float, start_J: float, end: float, end_J: float) -> _Block | None:
        seconds = end - start
        powers = [(at, power_W) for at, power_W in self._powers if start < at <= end + 1e-3]
        if not powers or not 0 < seconds <= _MAX_BLOCK_S or len(powers) < seconds / 1.25:
            return None
        windows = max(round(seconds / MEAN_WINDOW_S), 1)
        ends = [end - index * (seconds - MEAN_WINDOW_S) / max(windows - 1, 1) for index in range(windows)]
        means_W = [powers[max(bisect_right(powers, (at + 1e-3, 0.0)) - 1, 0)][1] for at in ends]
        instant_W = fmean(power_W for _, power_W in powers)
        block = _Block(seconds, self._reads, end_J - start_J, fmean(means_W) * seconds, instant_W * seconds)
        return block if block.mean_power_J and block.instant_power_J else None

    def _judge(self, block: _Block) -> None:
        if self.allows_fast_reads and block.reads / block.seconds > _FAST_READS_PER_S:
            self._fast.append(block)
            self._slow_since_trial = 0
        else:
            if not self._has_baseline:
                self._slow.clear()
            self._slow.append(block)
            self._slow_since_trial += 1
        self._learn_power_window()
        slow, fast = self.slow, self._agreement(self._fast)
        if slow:
            # Instantaneous power can alias with the load for seconds on end, so only a gross fault shows at once.
            evidence = len(self._slow) if self.power_window_s == MEAN_WINDOW_S else math.sqrt(len(self._slow))
            self.is_usable = slow.ratio + max(slow.error, 0.5 / evidence) >= _MIN_USABLE_RATIO
        if slow and fast:
            self._judge_trial(slow, fast)
        elif slow and slow.ratio + slow.error < 1 - _TOLERATED_LOSS and not self.reads_lower_it:
            self.loss_per_read_s = (1 - slow.ratio) / max(slow.reads_per_s, 1.0)  # at worst
        if self.is_usable:
            self._used = _Block(*(total + new for total, new in zip(self._used, block, strict=True)))  # type: ignore[arg-type]

    def _judge_trial(self, slow: Agreement, fast: Agreement) -> None:
        # A ratio that is as low under slow reads is the sensors' difference in gain, and no harm of ours.
        expected = min(slow.ratio + slow.error, 1.0)
        self._is_trial_failed = fast.ratio + fast.error < expected - _TOLERATED_LOSS
        if self._is_trial_failed:
            self.reads_lower_it = True
            self.loss_per_read_s = (1 - fast.ratio) / fast.reads_per_s
            if self._slow_since_trial > _SLOW_BLOCKS_PER_TRIAL_BLOCK * min(len(self._fast), 3):
                self._fast.clear()  # The evidence may have been chance.
                self._is_trial_failed = False
        else:
            self.loss_per_read_s = 0.0
            if fast.ratio - fast.error > expected - 2 * _TOLERATED_LOSS:
                self.reads_lower_it = False

    def _learn_power_window(self) -> None:
        """Under a changing load, one of the two ways to take the power sensor follows the counter much better."""
        blocks = max(self._slow, self._fast, key=len)
        if len(blocks) >= _MIN_BLOCKS_FOR_WINDOW:
            as_mean, as_instant = (_scatter(blocks, reference) for reference in ("mean_power_J", "instant_power_J"))
            if max(as_mean, as_instant) > max(2 * min(as_mean, as_instant), _MIN_NOISE):
                self.power_window_s = MEAN_WINDOW_S if as_mean < as_instant else 0.0

    def _agreement(self, blocks: Sequence[_Block]) -> Agreement | None:
        if not blocks:
            return None
        reference, seconds = self._reference(blocks), sum(block.seconds for block in blocks)
        misdating = self._dating_error_s / seconds
        error = misdating + 2 * self._noise(blocks, reference) / math.sqrt(len(blocks))
        return Agreement(_ratio(blocks, reference), error, sum(block.reads for block in blocks) / seconds)

    def _reference(self, blocks: Sequence[_Block]) -> str:
        """The field to compare the counter with. While the window is unknown, the counter gets the benefit."""
        if self.power_window_s is not None:
            return "mean_power_J" if self.power_window_s else "instant_power_J"
        return min("mean_power_J", "instant_power_J", key=lambda reference: abs(_ratio(blocks, reference) - 1))

    def _noise(self, blocks: Sequence[_Block], reference: str) -> float:
        return max(_scatter(blocks, reference), _MIN_NOISE)


class InstantPowerCheck:
    """Finds whether instant power is the mean of a whole update period, in which case it follows the counter."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None  # time and counter
        self._last_W: float | None = None
        self._mismatch_W = self._movement_W = self._level_W = 0.0

    @property
    def is_mean(self) -> bool | None:
        """None while the load has been too steady to tell."""
        if self._movement_W < 0.05 * self._level_W or not self._level_W:
            return None
        return self._mismatch_W < 0.3 * self._movement_W

    def add(self, at: float, counter_J: float, instant_W: float) -> None:
        last, self._last = self._last, (at, counter_J)
        if last and at > last[0] and 0 < (power_W := (counter_J - last[1]) / (at - last[0])) < _MAX_POWER_W:
            if self._last_W is not None:
                self._mismatch_W += abs(instant_W - power_W)
                self._movement_W += abs(instant_W - self._last_W)
                self._level_W += instant_W
            self._last_W = instant_W


def _ratio(blocks: Sequence[_Block], reference: str) -> float:
    return float(sum(block.counter_J for block in blocks) / sum(getattr(block, reference) for block in blocks))


def _scatter(blocks: Sequence[_Block], reference: str) -> float:
    """The standard deviation of one block's ratio."""
    ratio, mean_J = _ratio(blocks, reference), fmean(getattr(block, reference) for block in blocks)
    squares = sum((block.counter_J - ratio * getattr(block, reference)) ** 2 for block in blocks)
    return math.sqrt(squares / max(len(blocks) - 1, 1)) / mean_J
