"""Counts a call's steps, and keeps a histogram of their lengths."""

from time import monotonic

from itwin_profile.recording.steps import FIRST_STEPS, Histogram, LoaderFacts, StepMark, bin_of


class StepCounter:
    """Steps are counted automatically until `step` is first called. Hold the tracker's lock to use it."""

    flops: float
    last_step_at: float

    def __init__(self, is_automatic: bool) -> None:
        self.is_automatic = is_automatic
        self.precision: str | None = None
        self.flops_note: str | None = None  # why there are no FLOPs
        self.trainer_keys: list[str] = []
        self.loader: LoaderFacts | None = None
        self.batches = 0  # from any DataLoader, as a sign of life
        self._clear()

    @property
    def last(self) -> StepMark:
        return StepMark(self.last_step_at, self.steps, self.samples, self.tokens, self.flops)

    def add(self, samples: int, tokens: int, flops: float) -> None:
        now = monotonic()
        self.steps += 1
        self.samples += samples
        self.tokens += tokens
        self.flops += flops
        if self.steps > FIRST_STEPS:
            number = bin_of(now - self.last_step_at)
            self.bins[number] = self.bins.get(number, 0) + 1
        else:
            self.first.append(StepMark(now, self.steps, self.samples, self.tokens, self.flops))
        self.last_step_at = now

    def take_over(self) -> None:
        """The script counts its own steps, which need not be the optimiser's."""
        self.is_automatic = False
        self._clear()

    def _clear(self) -> None:
        self.steps = self.samples = self.tokens = 0
        self.flops = self.last_step_at = 0.0
        self.knows_samples = True
        self.first: list[StepMark] = []
        self.bins: Histogram = {}
