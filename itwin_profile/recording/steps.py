"""What a recording holds of the steps: marks of how many there were, and histograms of their lengths."""

import enum
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from itwin_profile.recording.computation import Computation
from itwin_profile.recording.profile import from_known_keys

FIRST_STEPS = 3  # The steady state begins when these have ended. They allocate, tune and compile.
SIZED_STEPS = 128  # The first of the steady state, of which each one's length and allocations are recorded.
BINS_PER_E_FOLD = 100  # of a histogram of step times, whose bins are thus 1% wide

Histogram = dict[int, int]


class Basis(enum.IntEnum):
    """What counts as a step. A later one takes over from an earlier one."""

    BATCH = 0  # of a DataLoader
    GENERATION = 1  # a call of `generate`
    UPDATE = 2  # of the weights
    MARK = 3  # a call of `step`


class StepMark(NamedTuple):
    """The end of a step, and the totals until then."""

    at: float  # in a recording, from the start of the call
    steps: int
    samples: int
    tokens: int
    flops: float


class LongStep(NamedTuple):
    """A step that took several times as long as usual, as one does that follows an evaluation."""

    end: StepMark
    seconds: float


@dataclass(frozen=True)
class LoaderFacts:
    """How the DataLoader that feeds the steps is set up, and how long the loop has waited for it."""

    workers: int = 0
    is_persistent: bool = False
    cores: float = 1.0  # that this rank may use
    first_batch_wait_s: float = 0.0  # of each epoch but the first
    other_wait_s: float = 0.0
    step_bytes: float | None = None  # of the tensors that it gives for a step
    pins: bool | None = None
    built_at: str | None = None  # the user's line
    repeats_in_workers: bool = False  # A stream that does not shard itself gives each worker all its data.
    uses_cuda: bool = False  # which a forked worker cannot
    changes_between_epochs: bool = False  # which persistent workers would not see
    forks: bool = True  # Else workers import the script again.


@dataclass
class GPUTimes:
    """What CUDA events have shown."""

    step_bins: Histogram = field(default_factory=dict)
    phases_s: dict[str, float] = field(default_factory=dict)  # by path
    loading_s: float = 0.0  # the part of `fetching_s` in which the job's stream had nothing to do
    fetching_s: float = 0.0  # the host's time in a DataLoader's fetches: in the steady state, if there is one
    held_MiB: list[float] = field(default_factory=list)  # in tensors, after an early step and after the latest


@dataclass
class StepRecord:
    """What a call's steps were like. How many there were is in the tallies."""

    step_bins: Histogram = field(default_factory=dict)  # of the steady state
    precision: str | None = None
    loader: LoaderFacts | None = None
    gpu_times: GPUTimes | None = None
    flops_note: str | None = None  # why there are no FLOPs
    trainer_keys: list[str] = field(default_factory=list)  # of `TorchTrainer`'s YAML file, that take effect
    basis: int | None = None  # a `Basis`; None with no step, and in recordings that do not tell
    masked_tokens: int = 0  # of the batches that had a mask,
    padding: int = 0  # and their padding
    unmasked_tokens: int = 0  # of the other batches
    functions: list[str] = field(default_factory=list)  # those of `TELLING_FUNCTIONS` that a stack sample showed
    computation: Computation | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_profile(cls, profile: Mapping[str, Any]) -> "StepRecord":
        record = from_known_keys(cls, entry := profile.get("step_record", {}))
        record.step_bins = _with_whole_keys(record.step_bins)
        record.loader = entry.get("loader") and from_known_keys(LoaderFacts, entry["loader"])
        record.computation = entry.get("computation") and from_known_keys(Computation, entry["computation"])
        if entry.get("gpu_times"):
            record.gpu_times = from_known_keys(GPUTimes, entry["gpu_times"])
            record.gpu_times.step_bins = _with_whole_keys(record.gpu_times.step_bins)
        return record


def bin_of(seconds: float) -> int:
    """Counted from a nanosecond, so that none is negative."""
    return int(BINS_PER_E_FOLD * math.log1p(1e9 * seconds))


def seconds_of(bin_number: int) -> float:
    return 1e-9 * math.exp((bin_number + 0.5) / BINS_PER_E_FOLD)


def quantile_s(bins: Histogram, share: float) -> float | None:
    left = share * sum(bins.values())
    for number in sorted(bins):
        if (left := left - bins[number]) <= 0:
            return seconds_of(number)
    return None


def _with_whole_keys(bins: Mapping[Any, int]) -> Histogram:
    return {int(number): count for number, count in bins.items()}
