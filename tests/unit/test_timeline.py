"""One span has one figure, whoever asks, and a kill loses about one interval of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from itwin_profile.analysis.charts import Charts
from itwin_profile.analysis.summary import summarize
from itwin_profile.recording import writer
from itwin_profile.recording.events import SCRIPT
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.recording.reader import open_recording
from itwin_profile.sampler import tallies as tally_log
from itwin_profile.sampler.protocol import Span as PhaseSpan
from itwin_profile.timeline import calls as calls_module
from itwin_profile.timeline import gpus
from itwin_profile.timeline.calls import load_calls
from itwin_profile.timeline.gpus import Span
from tests.support.drawn_jobs import COLLECTIVE
from tests.support.fake_clock import FORWARD, LOADING, SAVING, START, Job, Run
from tests.support.recordings import EPOCH_START, write_call

STEP = (32, 0, 0)


def add_phase(job, name, *pieces):
    start = job.end
    for piece in pieces:
        job.add(*piece)
    count = sum(span.path == (name,) for span in job.spans)
    job.spans.append(PhaseSpan((name,), count, start, job.end, 0, 0, 0))


@pytest.fixture(scope="module")
def mixed_job(tmp_path_factory):
    job = Job("h100").add(3).bursts(10).add(6, 1, COLLECTIVE, 150).bursts(10, seed=1)
    (call,) = load_calls(Run(tmp_path_factory.mktemp("job"), job, lost=(START + 6, START + 9)).recording)
    return job, call


@given(st.lists(st.floats(0, 29), min_size=3, max_size=3))
def test_any_span_adds_up_and_holds_the_truth_within_its_error(mixed_job, instants_s):
    (job, call), (start_s, middle_s, end_s) = mixed_job, sorted(instants_s)
    whole = gpus.usage([Span(call, start_s, end_s)])
    assert whole.work_s + whole.waiting_s + whole.idle_s + whole.unmeasured_s == pytest.approx(whole.gpu_s, abs=0.01)
    least_J, most_J = whole.energy_range_J(call.gpus[0].max_power_W)
    assert least_J - 60 <= job.joules_at(START + end_s) - job.joules_at(START + start_s) <= most_J + 60  # one update
    if min(middle_s - start_s, end_s - middle_s) > 0.5:
        halves = gpus.usage([Span(call, start_s, middle_s), Span(call, middle_s, end_s)])
        assert (halves.energy_J, halves.busy_s) == pytest.approx((whole.energy_J, whole.busy_s), rel=0.001, abs=0.01)


def test_spans_that_overlap_count_their_gpu_once(mixed_job):
    _, call = mixed_job
    overlapping = gpus.usage([Span(call, 10, 20), Span(call, 15, 25), Span(call, 12, 13)])
    assert overlapping == pytest.approx(gpus.usage([Span(call, 10, 25)]), abs=0.01)


def test_a_launcher_fills_in_only_the_time_that_no_rank_covers(tmp_path):
    launcher = Job("h100").add(10).add(20, 1).add(5)
    Run(tmp_path, launcher, subject=SCRIPT, holds_memory=False, pid=2**22, checks=False)
    rank = Job("h100").repeat(20, (0.2, 1, FORWARD), jitter=0, counts=STEP)
    summary = Run(tmp_path, rank, begins_s=10).summary
    assert summary.gpu_energy_J == pytest.approx(launcher.true_J, rel=0.01)
    assert (summary.duration_s, summary.launch_s, summary.idle_s) == pytest.approx((35, 15, 15), abs=0.5)
    assert ([rank.rank for rank in summary.ranks], summary.gpus[0].shared) == ([0], False)
    assert (summary.idle[0].cause, summary.startup_s) == ("before and after the ranks", pytest.approx(10.2, abs=0.1))


def test_a_kill_loses_about_an_interval_of_steps_phases_and_causes(tmp_path):
    job = Job("h100").repeat(300, (0.5, 1, FORWARD), jitter=0, counts=STEP)
    add_phase(job, "saving", (20, 0, SAVING))
    summary = Run(tmp_path, job, killed_at=START + 306).summary
    (saving,) = summary.phases
    assert (summary.outcome, summary.steps) == ("killed", len(job.steps))
    assert 304 <= summary.duration_s <= 306
    assert (saving.duration_s, summary.idle[0].seconds) == pytest.approx((5, 5), abs=1.1)
    assert saving.gpu_energy_J == pytest.approx(saving.duration_s * job.card.idle_watts, rel=0.05)
    assert summary.idle[0].location == SAVING.location


@pytest.mark.parametrize("seed", range(8))
def test_a_phase_at_the_very_start_does_not_void_the_others(tmp_path, seed):
    job = Job("h100")
    for _ in range(8):
        add_phase(job, "fit", (1.7, 1))
        job.add(0.3)
    (fit,) = Run(tmp_path, job, seed).summary.phases
    assert fit.gpu_energy_J == pytest.approx(8 * 1.7 * job.busy_W, rel=0.03)


def test_a_phase_that_falls_into_a_gap_once_keeps_its_other_spans(tmp_path):
    job = Job("h100").add(4)
    for _ in range(8):
        add_phase(job, "fit", (2, 1))
        job.add(2)
    (fit,) = Run(tmp_path, job, lost=(START + 11.5, START + 14.5)).summary.phases
    assert (fit.coverage, fit.gpu_energy_J) == pytest.approx((7 / 8, 7 * 2 * job.busy_W), rel=0.03)


@pytest.mark.parametrize("seed", range(10))
def test_a_first_epoch_that_begins_idle_has_its_energy_on_a_busy_machine(tmp_path, seed):
    job, true_J = Job("h100").add(0.002), []
    for number in range(2):
        start = job.end
        job.spans.append(PhaseSpan(("epoch",), number, start, job.add(0.25).bursts(1.1, seed + number).end, 0, 0, 0))
        true_J.append(job.joules_at(job.end) - job.joules_at(start))
    epochs = Run(tmp_path, job.add(0.05), seed, late_s=0.02).summary.epochs
    assert [epoch.gpu_energy_J for epoch in epochs] == pytest.approx(true_J, rel=0.03)


def test_an_epoch_in_a_gap_has_a_range_that_holds_the_truth(tmp_path):
    job = Job("h100").add(3)
    for number in range(10):
        add_phase(job, "epoch", (1.5, 1, FORWARD, 300 + 30 * number))
    epochs = Run(tmp_path, job, lost=(START + 7, START + 12)).summary.epochs
    assert None in [epoch.gpu_energy_J for epoch in epochs]
    assert all(epoch.min_energy_J <= 1.5 * (300 + 30 * epoch.epoch) <= epoch.max_energy_J for epoch in epochs)


def test_the_strip_of_back_to_back_epochs_is_full(tmp_path):
    job = Job("h100").add(5)
    for _ in range(12):
        add_phase(job, "epoch", (1.5, 1))
    edges_s, strips = Charts(load_calls(Run(tmp_path, job.add(5)).recording)).strips()
    shares = strips["phase epoch"]
    assert shares[(edges_s[:-1] >= 5) & (edges_s[1:] <= 23)].min() > 0.99
    assert shares[(edges_s[1:] <= 4.5) | (edges_s[:-1] >= 23.5)].max() == 0


@pytest.mark.parametrize(("is_suspended", "steady_s"), [(True, 20), (False, 80)])
def test_a_suspension_of_the_whole_job_is_no_part_of_the_steady_state(tmp_path, is_suspended, steady_s):
    step = (0.05, 1, FORWARD)
    job = Job("h100").repeat(10.3, step, counts=STEP)
    frozen = (job.end, job.end + 60)
    job.add(60) if is_suspended else job.repeat(60, step, counts=STEP)
    steady = Run(tmp_path, job.repeat(10, step, counts=STEP), frozen=frozen, is_suspended=is_suspended).summary.steady
    assert steady.steps_per_s == pytest.approx(20, rel=0.01)
    assert steady.duration_s == pytest.approx(steady_s, abs=2)


def test_a_gpu_day_takes_under_15_mb(tmp_path, monkeypatch):
    """At the pace of a call that is hours old, with the profiles that it then writes in a day."""
    monkeypatch.setattr(tally_log, "_MIN_PERIOD_S", tally_log.tally_period_s(86400))
    job, lines = Job("h100"), [CodeLocation("compute", "forward", f"model.py:{line}") for line in range(4)]
    while job.end < START + 240:
        start = job.end
        job.repeat(20, (0.1, 0, LOADING), *((0.1, 1, line) for line in lines), counts=STEP)
        job.spans.append(PhaseSpan(("training",), len(job.spans), start, job.end, 0, 0, 0))
    files = Run(tmp_path, job).recording.calls[0].files
    growing_bytes = (files.samples.stat().st_size + files.tallies.stat().st_size) / (job.end - START) * 86400
    assert growing_bytes + 288 * len(files.profile.read_bytes().splitlines()[-1]) < 15e6


def test_files_that_have_rolled_over_read_as_one(tmp_path, monkeypatch):
    def summary_of(savedir):
        job = Job("h100").repeat(30, (0.2, 0, LOADING), (0.3, 1, FORWARD), counts=STEP)
        return Run(savedir, job).summary.to_dict()

    whole = summary_of(tmp_path / "whole")
    monkeypatch.setattr(writer, "PART_BYTES", 1001)
    assert summary_of(tmp_path / "parts") == whole
    assert len(list(tmp_path.glob("parts/job/rank-00000/*.bin.[12]"))) == 4


def test_a_very_long_call_is_condensed_and_keeps_its_figures(tmp_path, monkeypatch):
    job = Job("h100").add(8).repeat(60, (0.2, 0, LOADING), (0.3, 1, FORWARD), counts=STEP).add(12, 0, SAVING)
    run = Run(tmp_path, job)
    for name, limit in {"_MAX_INTERVALS": 40, "_BLOCK_ROWS": 10, "_MAX_TALLIES": 50, "_TALLY_CELLS": 6}.items():
        monkeypatch.setattr(calls_module, name, limit)
    (call,), short, whole = load_calls(run.recording), summarize(run.recording), run.summary
    assert (len(call.host["elapsed_s"]) < 20, len(call.tallies) < 50, short.complete) == (True, True, True)
    assert (short.gpu_energy_J, short.idle_s) == pytest.approx((whole.gpu_energy_J, whole.idle_s))
    assert (short.steps, short.steady.steps_per_s) == pytest.approx((whole.steps, whole.steady.steps_per_s))
    assert [cause.seconds for cause in short.idle] == pytest.approx([cause.seconds for cause in whole.idle])


def test_a_released_file_of_over_5_gb_is_not_refused(tmp_path):
    path = write_call(tmp_path / "job", start=EPOCH_START).samples
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(len(data) + 104 * 50_000_000)
        file.write(data[-3 * 104 :])
    assert open_recording(tmp_path / "job").calls[0].last_row_s == 20


def test_counts_beyond_single_precision_come_out_exact(tmp_path):
    job = Job("h100").repeat(5, (0.01, 1, FORWARD), counts=(1_000_003, 987_654_321, 0))
    summary = Run(tmp_path, job).summary
    assert (summary.samples, summary.tokens) == (1_000_003 * len(job.steps), 987_654_321 * len(job.steps))


def steady_job():
    return Job("h100").repeat(20, (0.1, 1.0, FORWARD), counts=(32, 0, 1e12))


def test_gpus_that_a_rank_has_in_turn_do_not_add_up_in_the_steady_state(tmp_path):
    alone = summarize(Run(tmp_path / "alone", steady_job()).recording, {"peak_tflops": 100}).steady
    Run(tmp_path, steady_job(), checks=False)
    moved = Run(tmp_path, steady_job(), gpu_number=1, begins_s=100, checks=False).recording
    steady = summarize(moved, {"peak_tflops": 100}).steady
    assert steady.energy_per_step_J == pytest.approx(alone.energy_per_step_J, rel=0.01)
    assert steady.mfu_percent == pytest.approx(alone.mfu_percent, rel=0.01)


def test_the_steps_of_scripts_side_by_side_add_up(tmp_path):
    alone = Run(tmp_path / "alone", steady_job()).summary
    for number in range(2):
        options = {"gpu_number": number, "begins_s": number / 10, "pid": 2**22 + number}
        both = Run(tmp_path, steady_job(), subject=SCRIPT, checks=False, **options).summary
    assert both.steps == 2 * alone.steps
    assert both.energy_per_step_J == pytest.approx(alone.energy_per_step_J, rel=0.01)
    assert both.steady.energy_per_step_J == pytest.approx(alone.steady.energy_per_step_J, rel=0.01)


@pytest.mark.parametrize("damaged_s", [0.0, 9999.0])
def test_a_row_with_a_damaged_time_costs_no_other(tmp_path, damaged_s):
    write_call(tmp_path, power_W=100, columns={"elapsed_s": [*range(1, 18), damaged_s, 19, 20]})
    summary = summarize(open_recording(tmp_path))
    assert (summary.gpu_energy_J, summary.damaged) == (pytest.approx(2000), True)


def test_a_shared_gpu_gets_its_energy_from_the_rank_that_read_it_throughout(tmp_path):
    is_read = np.arange(20) < 2
    gap = {"covered_s": is_read, "energy_J": np.where(is_read, [100, 200, *[0] * 18], np.nan)}
    write_call(tmp_path, 0, 2, power_W=np.where(is_read, 100, np.nan), gpu=0, columns=gap)
    write_call(tmp_path, 1, 2, power_W=100, gpu=0, start=EPOCH_START + 0.1)
    assert summarize(open_recording(tmp_path)).gpu_energy_J == pytest.approx(2000, rel=0.01)


def test_the_mean_utilisation_covers_the_same_span_as_the_energy(tmp_path):
    write_call(tmp_path, seconds=7, utilization=[0] * 5 + [70] * 2, warmup_time=5)
    assert summarize(open_recording(tmp_path)).gpu_utilization_percent == pytest.approx(20)


def test_a_launchers_time_after_its_rank_gets_none_of_the_ranks_energy(tmp_path):
    """Its row from 4 s to 5 s has the end of the work, and the rank's end lies in the middle of that row."""
    rank_W, launcher_W = np.array([100, 600, 600, 600]), np.array([100, 350, 600, 600, 350, 100])
    for power_W, start_s, first_J, held in ((launcher_W, 0, 0, False), (rank_W, 0.5, 50, True)):
        columns = {"counter_J": 5000 + first_J + np.cumsum(power_W)}
        options = {"start": EPOCH_START + start_s, "columns": columns, "subject": SCRIPT, "is_confirmed": held}
        write_call(tmp_path, seconds=len(power_W), power_W=power_W, pid=int(held), **options)
    assert summarize(open_recording(tmp_path)).gpu_energy_J == pytest.approx(launcher_W.sum())
