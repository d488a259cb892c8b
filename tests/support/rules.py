"""Rules 2 to 5 of docs/architecture.md, which hold for any job. The truth is the rig's, and never the product's."""

from dataclasses import dataclass

import pytest

_SLACK_S = 1.0  # a sensor's longest window
_LOSSY_COUNTER_ERROR = 0.1
_SAMPLING_ERROR = 0.1  # of a time that is known from stack samples


@dataclass(frozen=True)
class JobTruth:
    energy_J: float | None  # None where the sensors were made to lie
    has_succeeded: bool = True
    causes: frozenset[str] | None = None  # the kinds of finding that would be true; None for any
    duration_s: float | None = None
    restarts: int | None = None
    edge_J: float = 0.0  # what the ends of a short job may add to the error
    reads_lower_counter: bool = False  # On such a card we promise only that the range holds the truth.


def check_rules(summary, truth=None, energy_error=0.03):
    """With no truth, it checks only that the figures agree with each other."""
    _check_figures_agree(summary)
    if truth is None:
        return
    _check_the_total_is_whole(summary, truth, energy_error)
    _check_the_outcome_is_the_jobs(summary, truth)
    if truth.causes is not None:
        assert {finding.kind for finding in summary.findings} <= truth.causes


def _check_the_total_is_whole(summary, truth, error):
    """What was not seen lowers the coverage."""
    if truth.duration_s is not None:
        assert summary.duration_s == pytest.approx(truth.duration_s, abs=_SLACK_S)
    if truth.energy_J is None:
        return
    if truth.reads_lower_counter:
        assert sum(gpu.min_energy_J for gpu in summary.gpus) <= truth.energy_J
        assert sum(gpu.max_energy_J for gpu in summary.gpus) >= truth.energy_J
        error = _LOSSY_COUNTER_ERROR
    allowed_J = max(error * truth.energy_J, truth.edge_J)
    assert summary.gpu_energy_J <= truth.energy_J + allowed_J
    if summary.gpu_energy_coverage > 0.99:
        assert summary.gpu_energy_J >= truth.energy_J - allowed_J


def _check_the_outcome_is_the_jobs(summary, truth):
    assert (summary.outcome == "returned") == truth.has_succeeded
    assert (summary.complete and not summary.failed) == truth.has_succeeded
    assert truth.restarts in (None, summary.restarts)


def _check_figures_agree(summary):
    for span, length_s in [(summary, summary.run_s), *((rank, rank.duration_s) for rank in summary.ranks)]:
        if span.idle_s is not None:
            assert span.idle_s + (span.waiting_s or 0) + span.unmeasured_s <= length_s + _SLACK_S
            assert sum(cause.seconds for cause in span.idle) <= (1 + _SAMPLING_ERROR) * span.idle_s + _SLACK_S

    if summary.idle_s is not None:
        lost_s = max((rank.idle_s or 0) + (rank.waiting_s or 0) for rank in summary.ranks)
        # A throttled GPU loses time while it works, a stalled one may, and a spare one is not in the totals.
        others = ("throttled", "stalled")
        claims = [found for found in summary.findings if found.kind not in others and found.rank is not None]
        claimed_s = sum(found.seconds or 0 for found in claims)
        assert claimed_s <= (1 + _SAMPLING_ERROR) * lost_s + _SLACK_S
    for finding in summary.findings:
        assert (finding.saved_energy_J or 0) <= (finding.energy_J or 0)

    if (steady := summary.steady) is not None:
        assert steady.duration_s <= summary.duration_s + _SLACK_S
        assert steady.steps <= summary.steps
        assert (steady.waiting_s or 0) <= max(rank.waiting_s or 0 for rank in summary.ranks) + _SLACK_S
    if summary.complete and summary.gpu_energy_J:
        parts_J = [phase.gpu_energy_J or 0 for phase in summary.phases]
        parts_J.append(sum(epoch.gpu_energy_J or 0 for epoch in summary.epochs))
        assert max(parts_J) <= 1.03 * summary.gpu_energy_J
