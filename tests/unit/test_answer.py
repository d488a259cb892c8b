"""What the views say first, and what the timeline marks."""

import numpy as np
import pytest

from itwin_profile.analysis.charts import WAITING, Charts
from itwin_profile.analysis.summary import summarize
from itwin_profile.recording.reader import open_recording
from itwin_profile.sampler.protocol import Span
from itwin_profile.timeline.calls import load_calls
from itwin_profile.views import answer
from itwin_profile.views.shown import shown
from tests.support.fake_clock import FORWARD, LOADING, START, Job, Run
from tests.support.recordings import write_call

FAILURE = {"event": "failure", "error": "OutOfMemoryError", "location": "train.py:9", "source": "loss.backward()"}


@pytest.mark.parametrize(
    ("call", "banner"),
    [
        (
            {"outcome": "raised", "extra_events": [FAILURE]},
            "it raised OutOfMemoryError at train.py:9: `loss.backward()`",
        ),
        ({"outcome": "killed"}, "The job was killed"),
        ({"outcome": None, "age_s": 3600}, "The job was killed"),
        ({"world_size": 2}, "no recording from rank 1"),
        ({"utilization": np.repeat([99, np.nan], 10)}, "The utilisation covers 50%"),
        ({"simulated": True}, "SIMULATED"),
    ],
)
def test_a_busy_job_that_ended_badly_or_was_partly_measured_is_not_healthy(tmp_path, call, banner):
    write_call(tmp_path / "job", **{"utilization": 99, **call})
    summary = summarize(open_recording(tmp_path))
    assert banner in answer.closing_lines(summary)[0]
    assert not answer.is_healthy(summary)


@pytest.mark.parametrize(("percent", "is_healthy"), [(99, True), (80, False)])
def test_having_no_finding_is_not_enough_to_be_healthy(tmp_path, percent, is_healthy):
    write_call(tmp_path / "job", utilization=percent)
    summary = summarize(open_recording(tmp_path))
    assert (summary.findings, answer.is_healthy(summary)) == ([], is_healthy)


def test_a_summary_prints_as_a_few_lines(tmp_path):
    job = Job("h100").add(3).repeat(20, (0.3, 0, LOADING), (0.2, 1, FORWARD), counts=(8, 0, 0))
    summary = Run(tmp_path, job).summary
    verdict, total, finding, advice = str(shown(summary)).splitlines()
    assert (verdict, summary.headline) == (summary.verdict, "GPU idle 60% of the steady state")
    assert "on 1 GPU (coverage 100%), at 1.99 steps/s" in total
    assert finding.startswith("Finding (input_bound)")
    assert "times the speed" in advice


def strips_of(run):
    edges, strips = Charts(load_calls(run.recording)).strips()
    return {name: np.interp([1.5, 7, 17], edges[1:], shares).tolist() for name, shares in strips.items()}


def test_the_timeline_marks_start_up_and_waiting(tmp_path):
    job = Job("h100").add(0.5, 1).add(2.5).repeat(9, (0.2, 1, FORWARD), counts=(8, 0, 0)).add(10, 1, watts=150)
    assert strips_of(Run(tmp_path, job)) == {"start-up": [1, 0, 0], WAITING: pytest.approx([0, 0, 1], abs=0.1)}


def test_phases_that_alternate_within_an_interval_show_as_mixed(tmp_path):
    job = Job("h100").add(22, 1)
    job.spans = [Span(("ab"[n % 2],), n // 2, START + n / 2, START + n / 2 + 0.5, 0, 0, 0) for n in range(24)]
    job.spans.append(Span(("c",), 0, START + 12, START + 21, 0, 0, 0))
    mixed = pytest.approx([0.5, 0.5, 0], abs=0.2)
    assert strips_of(Run(tmp_path, job)) == {"phase a": mixed, "phase b": mixed, "phase c": [0, 0, 1]}
