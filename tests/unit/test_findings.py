"""Idle causes and findings that must hold with queued work and a slow sensor, on a fake clock."""

import json
import types

import numpy as np
import pytest

from itwin_profile.analysis.summary import summarize
from itwin_profile.backends.base import Throttle
from itwin_profile.monitor import auto_steps
from itwin_profile.monitor.frames import Frame
from itwin_profile.monitor.locations import classify
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.recording.reader import open_recording
from itwin_profile.recording.steps import GPUTimes
from tests.support.fake_clock import AUGMENT, BACKWARD, FORWARD, LOADING, OPTIMIZER, SAVING, Job, Run, draw_steps
from tests.support.recordings import write_call
from tests.support.traces import read_trace

UNNAMED_WAIT, LOGGING = CodeLocation("host", "report", "train.py:8"), CodeLocation("host", "logging", "train.py:9")
COLLECTIVE = CodeLocation("collective", "waiting for other ranks", "train.py:10")


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def loading_s(summary):
    return sum(cause.seconds for cause in summary.idle if cause.cause == "data loading")


def real_steps(card, name):
    sites = {"loading": LOADING, "forward": FORWARD, "backward": BACKWARD, "optimizer": OPTIMIZER}
    parts = [(0.001, float(row["gpu_busy_share"]), sites[row["host"]]) for row in read_trace(f"steps_{name}.csv")]
    return Job(card).add(3).repeat(30, *parts, jitter=0, counts=(32, 0, 0))


@pytest.mark.parametrize(("card", "error"), [("h100", 0.2), ("geforce", 0.3)])
def test_real_steps(tmp_path, card, error):
    bound = Run(tmp_path / "bound", real_steps(card, "input_bound"))
    assert loading_s(bound.summary) == pytest.approx(bound.job.idle_s["data loading"], rel=error)
    assert kinds(bound.summary) == ["input_bound"]
    assert kinds(Run(tmp_path / "fixed", real_steps(card, "input_fixed")).summary) == []
    assert kinds(Run(tmp_path / "healthy", real_steps(card, "healthy")).summary) == []


@pytest.mark.parametrize("card", ["h100", "geforce"])
def test_on_drawn_steps_ranges_hold_the_truth_and_no_advice_is_false(tmp_path, card):
    runs = [Run(tmp_path / str(seed), draw_steps(card, seed), seed) for seed in range(15)]
    holds = [
        cause.min_seconds <= run.job.idle_s[cause.cause] + 1e-3 <= cause.max_seconds
        for run in runs
        for cause in run.summary.idle
    ]
    assert np.mean(holds) >= 0.95
    advised = [run.job.idle_s["data loading"] for run in runs if "input_bound" in kinds(run.summary)]
    assert len(advised) >= 3
    assert min(advised) > 0.05 * 30


@pytest.mark.parametrize("card", ["h100", "geforce"])
def test_with_cuda_events_every_drawn_input_bound_job_is_found(tmp_path, card):
    for seed in range(15):
        job = draw_steps(card, seed, counts=(32, 0, 0))
        summary, true_s = Run(tmp_path / str(seed), job, seed, has_events=True).summary, job.idle_s["data loading"]
        assert loading_s(summary) == pytest.approx(true_s, rel=0.2, abs=0.3), seed
        if not 0.08 * 30 < true_s < 0.12 * 30:  # The threshold is a tenth.
            assert ("input_bound" in kinds(summary)) == (true_s > 0.1 * 30), seed


def test_events_around_a_fetch_that_itself_computes_on_the_gpu_prove_nothing(tmp_path):
    job = Job("h100").repeat(20, (0.03, 0.95, LOADING), (0.03, 1, FORWARD), counts=(32, 0, 0))
    job.loading_between = lambda start, end: GPUTimes(loading_s=(end - start) / 2, fetching_s=(end - start) / 2)
    assert kinds(Run(tmp_path, job, has_events=True).summary) == []


@pytest.mark.parametrize("seed", range(6))
def test_the_first_rise_of_a_slow_sensor_is_not_dated_late(tmp_path, seed):
    job = Job("geforce").add(5).add(10, 1, FORWARD)
    assert Run(tmp_path, job, seed).summary.idle_s == pytest.approx(5, abs=0.2)


def test_a_long_stall_keeps_its_end_beside_a_known_cause_that_is_partly_hidden(tmp_path):
    step = [(1.3, 0, LOADING), (0.45, 0, AUGMENT), (0.6, 1, SAVING), (0.8, 0, SAVING)]
    runs = [Run(tmp_path / str(seed), Job("h100").repeat(15, *step, seed=seed), seed) for seed in range(24)]
    found_s = sum(cause.seconds for run in runs for cause in run.summary.idle if cause.cause == AUGMENT.cause)
    # Over many seeds it finds 8% too little: part of the stall's last window goes to the line after it.
    assert found_s == pytest.approx(sum(run.job.idle_s[AUGMENT.cause] for run in runs), rel=0.1)


@pytest.mark.parametrize("card", ["h100", "geforce"])
def test_a_line_that_waits_for_the_gpu_under_any_name_is_not_the_top_cause(tmp_path, card):
    run = Run(tmp_path, Job(card).repeat(20, (0.004, 0, LOADING), (0.012, 1, UNNAMED_WAIT)))
    top = run.summary.idle[0]
    assert (top.cause, top.seconds) == ("data loading", pytest.approx(5, rel=0.2))
    assert top.is_undecided and "up to" in run.summary.verdict


@pytest.mark.parametrize("card", ["h100", "geforce"])
@pytest.mark.parametrize("step_s", [0.015, 0.18])
def test_loading_that_is_hidden_beside_idle_time_elsewhere_is_not_blamed(tmp_path, card, step_s):
    summary = Run(tmp_path, Job(card).repeat(30, (step_s / 3, 1, LOADING), (2 * step_s / 3, 0.5, FORWARD))).summary
    assert kinds(summary) == ["launch_bound" if step_s > 0.1 else "unexplained_idle"]
    assert all(cause.min_seconds == 0 for cause in summary.idle if cause.cause == "data loading")


@pytest.mark.parametrize("has_idled", [True, False])
def test_a_gpu_that_spins_at_idle_power_is_waiting(tmp_path, has_idled):
    job = Job("h100").add(1, 1, watts=550).add(2, 0 if has_idled else 1, watts=122 if has_idled else 550)
    run = Run(tmp_path, job.repeat(27, (1.8, 1, FORWARD, 152), (1.2, 1, FORWARD, 550), jitter=0))
    assert run.summary.waiting_s == pytest.approx(0.6 * 27, rel=0.05)
    assert kinds(run.summary) == ["waiting"]
    assert run.summary.verdict.startswith("GPU waiting 5")
    assert "waiting at idle power" in run.closing_line


def test_long_waits_show_through_a_slow_sensor(tmp_path):
    summary = Run(tmp_path, Job("geforce").add(8, 1).add(3).add(4, 1).add(15, 1, watts=125)).summary
    assert summary.waiting_s == pytest.approx(15, rel=0.1)


@pytest.mark.parametrize(
    "steps",
    [
        [(10, 1, FORWARD, 152)],
        [(3, 1, FORWARD, 200), (3, 1, FORWARD, 550)],
        [(3, 0.3, FORWARD, 150), (3, 1, FORWARD, 550)],
    ],
    ids=["always light", "light beside heavy", "few small kernels"],
)
def test_light_kernels_are_no_wait(tmp_path, steps):
    summary = Run(tmp_path, Job("h100").add(0.5, 1, watts=150).add(2).repeat(20, *steps)).summary
    assert summary.waiting_s < 0.5
    assert "waiting" not in kinds(summary)


def two_ranks(savedir, first, second, **options):
    Run(savedir, first, world_size=2, **options)
    return Run(savedir, second, seed=1, rank=1, world_size=2, **options).summary


def test_a_host_that_logs_behind_queued_work_is_no_straggler(tmp_path):
    first = Job("h100").repeat(20, (0.06, 1, LOGGING), (0.14, 1, BACKWARD))
    assert kinds(two_ranks(tmp_path, first, Job("h100").repeat(20, (0.2, 1, BACKWARD)))) == []


def test_a_gpu_that_is_half_as_fast_is_the_straggler(tmp_path):
    first = Job("h100").repeat(20, (0.11, 1, BACKWARD, 600), (0.11, 1, BACKWARD, 150))
    (finding,) = two_ranks(tmp_path, first, Job("h100").repeat(20, (0.22, 1, BACKWARD, 450))).findings
    assert (finding.kind, finding.rank) == ("straggler", 1)
    assert "its GPU works" in finding.evidence


@pytest.mark.parametrize(("busy", "watts"), [(1, 150), (0, 122)], ids=["spinning", "idle"])
def test_a_slow_host_is_the_straggler_however_the_other_gpu_waits(tmp_path, busy, watts):
    first = Job("h100").repeat(20, (0.2, 1, FORWARD), (0.3, busy, COLLECTIVE, watts))
    finding, cause = two_ranks(tmp_path, first, Job("h100").repeat(20, (0.3, 0, AUGMENT), (0.2, 1, FORWARD))).findings
    assert (cause.kind, cause.seconds, finding.location) == ("host_bound", None, "train.py:6")
    assert "overlap" in cause.evidence
    assert (finding.kind, finding.rank) == ("straggler", 1)
    assert "more in augment (train.py:6)" in finding.evidence


def test_ranks_that_never_use_their_gpus_hear_that_first(tmp_path):
    first = Job("h100").repeat(20, (0.2, 0, FORWARD), (0.3, 0, COLLECTIVE))
    summary = two_ranks(tmp_path, first, Job("h100").repeat(20, (0.5, 0, FORWARD)), holds_memory=False)
    assert kinds(summary) == ["unused_gpu", "straggler"]


def test_a_gpu_on_which_torch_holds_memory_is_in_use_though_it_reads_0_percent(tmp_path):
    job = Job("h100").repeat(20, (0.2, 0, LOADING), (0.002, 0, FORWARD), counts=(32, 0, 0))
    assert kinds(Run(tmp_path, job).summary) == ["input_bound"]


def test_a_rank_that_died_is_named_and_is_no_straggler(tmp_path):
    job = tmp_path / "job"
    write_call(
        job,
        0,
        2,
        seconds=30,
        power_W=np.repeat([550, 122, 550, 150], [4, 3, 3, 20]),
        utilization=np.repeat([100, 0, 100], [4, 3, 23]),
    )
    write_call(job, 1, 2, seconds=10, power_W=550, utilization=100, outcome=None, age_s=3600)
    summary = summarize(open_recording(job))
    assert kinds(summary) == ["waiting"]
    assert "The recording of rank 1 stopped" in summary.findings[0].evidence
    assert "rank 1: stopped before the call ended" in summary.quality


@pytest.mark.parametrize(
    ("throttle", "clock_MHz", "cost_s"),
    [
        (Throttle.HEAT, 1200, [None]),
        ([0] * 10 + [Throttle.BRAKE] * 10, [2000] * 10 + [500] * 10, [7.5]),
        (Throttle.POWER, 1200, []),
    ],
    ids=["no free clock", "brake", "an old recording's power cap"],
)
def test_throttling_is_costed_from_the_clock_or_not_at_all(tmp_path, throttle, clock_MHz, cost_s):
    write_call(tmp_path / "job", columns={"throttle": throttle, "sm_clock_MHz": clock_MHz})
    assert [finding.seconds for finding in summarize(open_recording(tmp_path / "job")).findings] == cost_s


@pytest.mark.parametrize(
    ("curve", "is_leak"),
    [
        (lambda t: t, True),
        (lambda t: 1 - np.exp(-2.2 * t), False),
        (lambda t: np.minimum(t, 0.8), False),
        (np.sqrt, False),
    ],
    ids=["steady", "saturating", "levels off late", "slowing"],
)
def test_memory_growth_must_keep_its_pace(tmp_path, curve, is_leak):
    write_call(tmp_path / "job", seconds=120, columns={"memory_used_MiB": 20_000 * curve(np.linspace(0, 1, 120))})
    assert kinds(summarize(open_recording(tmp_path / "job"))) == ["memory_growth"] * is_leak


def test_a_short_leak_is_found_though_the_last_interval_repeats_a_reading(tmp_path):
    memory_MiB = 256.0 * np.array([*range(17), 18, 18, 18])
    write_call(tmp_path / "job", seconds=20, columns={"memory_used_MiB": memory_MiB})
    assert kinds(summarize(open_recording(tmp_path / "job"))) == ["memory_growth"]


def frame(filename, function, line, module=""):
    return Frame(types.SimpleNamespace(co_filename=filename, co_name=function), line, module)


@pytest.mark.parametrize(
    "generated",
    [
        "<string>",
        "<eval_with_key>.3",
        f"/tmp/torchinductor_me/ab/c{'a' * 51}.py",
        f"/scratch/cache/xy/c{'b2' * 25}z.py",
    ],
)
def test_generated_code_is_never_the_users_line(generated):
    own = frame("/home/me/model.py", "torch_dynamo_resume_in_attend_at_12", 14)
    site = classify([frame(generated, "call", 80), own, frame("/home/me/train.py", "<module>", 3)])
    assert (site.location, site.inside) == ("model.py:14", "")
    assert site.cause in ("attend", "forward pass")


@pytest.mark.parametrize(
    ("called", "module"),
    [
        (json.__file__, "json"),
        ("/env/site-packages/torch/functional.py", "torch.functional"),
        (auto_steps.__file__, auto_steps.__name__),
    ],
)
def test_where_all_code_is_installed_the_line_is_the_callers(called, module):
    caller = frame("/env/site-packages/lab/train.py", "prepare", 14)
    site = classify([frame(called, "work", 80, module), caller, frame("/env/site-packages/lab/cli.py", "main", 3)])
    assert (site.cause, site.location) == ("prepare", "train.py:14")


@pytest.mark.parametrize("seed", [1070, 1159])
def test_steps_as_short_as_the_spacing_of_the_samples_give_no_false_advice(tmp_path, seed):
    run = Run(tmp_path, draw_steps("h100", seed), seed)
    assert run.job.idle_s["data loading"] < 0.1
    assert "input_bound" not in kinds(run.summary)


def test_two_of_the_users_files_with_one_name_are_told_apart():
    codes = [compile("", f"/project/{folder}/helpers_of_one_name.py", "exec") for folder in ("data", "model", "data")]
    assert [Frame(code, 1).location for code in codes] == [
        "helpers_of_one_name.py:1",
        "model/helpers_of_one_name.py:1",
        "helpers_of_one_name.py:1",
    ]
