"""Divides a step's measured time on the GPU among its kinds of work, by a roofline of the card."""

from dataclasses import dataclass
from typing import NamedTuple

from itwin_profile.analysis.peaks import Peaks, peaks_of
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Steady
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.recording.computation import Computation

# For a card from Ampere on that the table lacks: the fastest of those whose tensor cores gain least.
_MODEST_CARD = Peaks(209.5, 104.8, 104.8, 1.79)
_ACTIVATION_PASSES = 4  # An activation and its gradient are each written and read.
_WEIGHT_PASSES = 3  # read in both passes, and its gradient written; an update takes as many again
_OPERATION_S = 3e-6  # the least for its kernels of both passes, averaged over views, which have none
_MIN_EXPLAINED_SHARE = 0.005  # With less, the GPU's work is not what the graph shows.


class Share(NamedTuple):
    """The part of a step that some work takes."""

    least: float  # if it ran at the card's peak
    likely: float  # if all the step's work were as far from that peak


@dataclass(frozen=True)
class StepModel:
    """`step_s` and `working_share` are measured. The rest is what the work would take at the card's peaks."""

    computation: Computation
    peaks: Peaks
    step_s: float
    working_share: float
    allocated_bytes: float  # in a step, also by what needs no gradient

    @classmethod
    def of(cls, rank: RankData, computation: Computation, steady: Steady) -> "StepModel | None":
        device = rank.gpus[0].device
        peaks = peaks_of(device["name"], bool(device["shared"])) or (_MODEST_CARD if computation.has_bf16 else None)
        if peaks is None or not computation.operations or "fp64" in computation.flops:
            return None
        step_s, allocated_MiB = steady.duration_s / steady.steps, steady.step_allocation_MiB or 0.0
        model = cls(computation, peaks, step_s, (steady.working_percent or 0) / 100, allocated_MiB * BYTES_PER_MIB)
        return model if model._total_s >= _MIN_EXPLAINED_SHARE * step_s else None

    def products(self, precision: str) -> Share:
        return self._share(self._products_s(precision))

    @property
    def scores(self) -> Share:
        return self._share(self._traffic_s(_ACTIVATION_PASSES * self.computation.score_bytes))

    @property
    def weights(self) -> Share:
        """Work that a larger batch would not add to. A product hides the traffic that is shorter than its sums."""
        arithmetic_s = sum(map(self._products_s, self.computation.flops))
        return self._share(max(self._weights_s - arithmetic_s, 0.0))

    @property
    def _weights_s(self) -> float:
        of_passes = self.computation.weight_bytes
        return self._traffic_s(_WEIGHT_PASSES * (of_passes + of_passes / self.computation.backward_passes))

    @property
    def _total_s(self) -> float:
        own = self.computation
        moved_bytes = max(_ACTIVATION_PASSES * own.activation_bytes, 2 * (self.allocated_bytes - 2 * own.weight_bytes))
        arithmetic_s = sum(map(self._products_s, own.flops))
        return max(arithmetic_s, self._weights_s) + self._traffic_s(moved_bytes) + _OPERATION_S * own.operations

    def _products_s(self, precision: str) -> float:
        return self.computation.flops.get(precision, 0.0) / 1e12 / (self.peaks.tflops(precision) or self.peaks.half)

    def _traffic_s(self, moved_bytes: float) -> float:
        return moved_bytes / 1e12 / self.peaks.TB_per_s

    def _share(self, seconds: float) -> Share:
        likely = self.working_share * seconds / self._total_s
        least = min(seconds / self.step_s, likely)
        return Share(least, least if self.computation.has_hidden_work else likely)
