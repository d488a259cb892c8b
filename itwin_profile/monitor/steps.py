"""Counts a call's steps, and keeps a histogram of their lengths."""

from time import monotonic

from itwin_profile.recording.steps import FIRST_STEPS, Basis, Histogram, LongStep, StepMark, bin_of

_LONG_OVER_USUAL = 2.5
_MIN_LONG_S = 0.05  # A busy machine holds any step up for less.
_AVERAGED_STEPS = 8


class StepCounter:
    """Hold the tracker's lock to use it."""

    flops: float
    last_step_at: float
    _usual_s: float
    _longest: LongStep | None

    def __init__(self) -> None:
        self.basis: Basis | None = None
        self.is_training = False  # whether the steps are updates of weights, or the script's own
        self.precision: str | None = None
        self.flops_note: str | None = None  # why there are no FLOPs
        self.trainer_keys: list[str] = []
        self.batches = 0  # from any DataLoader, as a sign of life
        self.clear()

    @property
    def last(self) -> StepMark:
        return StepMark(self.last_step_at, self.steps, self.samples, self.tokens, self.flops)

    def accepts(self, basis: Basis) -> bool:
        """Whether such steps count. The first of a better kind begins the count anew."""
        if self.basis is None or basis > self.basis:
            self.basis, self.is_training = basis, basis >= Basis.UPDATE
            self.clear()
        return basis == self.basis

    def add(self, samples: int, tokens: int, flops: float) -> None:
        now = monotonic()
        seconds, self.last_step_at = now - self.last_step_at, now
        self.steps += 1
        self.samples += samples
        self.tokens += tokens
        self.flops += flops
        if self.steps <= FIRST_STEPS:
            self.first.append(self.last)
            self._usual_s = min(self._usual_s, seconds) if self.steps > 2 else seconds
            return
        number = bin_of(seconds)
        self.bins[number] = self.bins.get(number, 0) + 1
        if seconds > _LONG_OVER_USUAL * self._usual_s:
            if seconds > (self._longest.seconds if self._longest else _MIN_LONG_S):
                self._longest = LongStep(self.last, seconds)
            seconds = _LONG_OVER_USUAL * self._usual_s
        self._usual_s += (seconds - self._usual_s) / _AVERAGED_STEPS

    def take_long_step(self) -> LongStep | None:
        """The longest since the last call."""
        longest, self._longest = self._longest, None
        return longest

    def clear(self) -> None:
        self.steps = self.samples = self.tokens = 0
        self.flops = self.last_step_at = self._usual_s = 0.0
        self.knows_samples = True
        self.first: list[StepMark] = []
        self.bins: Histogram = {}
        self._longest = None
