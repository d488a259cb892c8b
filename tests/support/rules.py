"""What must hold of any job's summary. The truth comes from the rig, and never from the product's own figures."""

from dataclasses import dataclass

import pytest

from itwin_profile.analysis.results import Summary

_SLACK_S = 1.0  # a sensor's longest window
_SAMPLING_ERROR = 0.1  # of a time that is known from stack samples


@dataclass(frozen=True)
class JobTruth:
    energy_J: float
    has_succeeded: bool = True
    causes: frozenset[str] | None = None  # the kinds of finding that would be true; None for any


def check_rules(summary: Summary, truth: JobTruth, energy_error=0.03):
    _check_the_total_is_whole(summary, truth, energy_error)
    _check_the_outcome_is_the_jobs(summary, truth)
    _check_figures_agree(summary)
    if truth.causes is not None:
        assert {finding.kind for finding in summary.findings} <= truth.causes


def _check_the_total_is_whole(summary, truth, error):
    """What was not seen lowers the coverage."""
    assert summary.gpu_energy_J <= (1 + error) * truth.energy_J
    if summary.gpu_energy_coverage > 0.99:
        assert summary.gpu_energy_J == pytest.approx(truth.energy_J, rel=error)


def _check_the_outcome_is_the_jobs(summary, truth):
    assert (summary.complete and not summary.failed) == truth.has_succeeded


def _check_figures_agree(summary):
    for rank in summary.ranks:
        idle_s, waiting_s = rank.idle_s or 0, rank.waiting_s or 0
        assert idle_s + waiting_s + (rank.unmeasured_s or 0) <= rank.duration_s + _SLACK_S
        assert sum(cause.seconds for cause in rank.idle) <= (1 + _SAMPLING_ERROR) * idle_s + _SLACK_S
    lost_s = max((rank.idle_s or 0) + (rank.waiting_s or 0) for rank in summary.ranks)
    claimed_s = sum(finding.seconds or 0 for finding in summary.findings if finding.kind != "throttled")
    assert claimed_s <= (1 + _SAMPLING_ERROR) * lost_s + _SLACK_S
    for finding in summary.findings:
        assert (finding.saved_energy_J or 0) <= (finding.energy_J or 0)
    if (steady := summary.steady) is not None:
        assert steady.duration_s <= summary.duration_s
        assert (steady.waiting_s or 0) <= (summary.waiting_s or 0) + 1e-6
