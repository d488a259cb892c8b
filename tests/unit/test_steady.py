"""The steady state's figures, the forecast and its proof, on a fake clock."""

import linecache
import types

import pytest

from itwin_profile.analysis.comparison import compare, failed_gates
from itwin_profile.analysis.peaks import peak_tflops
from itwin_profile.analysis.summary import summarize
from itwin_profile.errors import ConfigError
from itwin_profile.monitor.frames import Frame
from itwin_profile.recording.lines import START_UP, CodeLocation
from itwin_profile.recording.steps import LoaderFacts
from itwin_profile.settings import Settings
from itwin_profile.views.comparison import sentences as comparison_sentences
from tests.support.fake_clock import BACKWARD, FORWARD, LOADING, Job, Run

IMPORTS = CodeLocation("host", START_UP, "train.py:1")
COUNTS = (32, 4096, 2e13)


def job(seconds=20, loading_s=0.0, compute_s=0.1, startup_s=4, card="h100", watts=600, **options):
    parts = [
        (loading_s + 1e-4, 0, LOADING),
        (compute_s / 3, 1, FORWARD, watts),
        (compute_s * 2 / 3, 1, BACKWARD, watts),
    ]
    return Job(card).add(startup_s, site=IMPORTS).repeat(seconds, *parts, counts=COUNTS, **options)


def test_the_steady_state_leaves_out_the_start_up(tmp_path):
    summary = Run(tmp_path, job(startup_s=20)).summary
    steady = summary.steady
    assert summary.startup_s == pytest.approx(20.1, abs=0.05)
    assert (steady.step_time_s, steady.samples_per_s, steady.tokens_per_s) == pytest.approx(
        (0.1, 320, 40960), rel=0.015
    )
    assert (steady.energy_per_step_J, steady.energy_per_token_J) == pytest.approx((60, 60 / 4096), rel=0.02)
    assert summary.samples_per_s == pytest.approx(160, rel=0.02)
    assert [(each.cause, round(each.seconds)) for each in summary.idle] == [(START_UP, 20)]
    assert summary.findings == []


def test_mfu_needs_a_peak(tmp_path):
    run = Run(tmp_path, job())
    assert run.summary.steady.mfu_percent is None
    assert "give peak_tflops" in run.summary.steady.mfu_basis
    assert summarize(run.recording, {"peak_tflops": 500}).steady.mfu_percent == pytest.approx(40, rel=0.02)
    assert summarize(run.recording, {"peak_tflops": 100}).steady.mfu_percent is None


@pytest.mark.parametrize(
    ("card", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "fp16", 756),
        ("NVIDIA A100-SXM4-80GB", "tf32", 156),
        ("Tesla V100-SXM2-32GB", "tf32", 15.7),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA L40", "bf16", 181),
        ("NVIDIA A10G", "bf16", 70),
        ("NVIDIA H20", "bf16", 148),
        ("NVIDIA GB200", "bf16", 2500),
        ("NVIDIA H800 PCIe", "bf16", 756),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA A10-24Q", "bf16", None),
        ("GRID A100-4C", "bf16", None),
    ],
)
def test_peaks_go_by_card_and_precision(card, precision, peak):
    assert peak_tflops(card, precision) == peak


def test_a_die_has_a_peak_and_a_slice_has_none():
    assert peak_tflops("AMD Instinct MI250X", "fp32", is_shared=True) == 47.9
    assert peak_tflops("NVIDIA H100 80GB HBM3", "bf16", is_shared=True) is None


def test_a_forecast_has_its_savings(tmp_path):
    (found,) = summarize(Run(tmp_path, job(36, loading_s=0.1)).recording, {"gpu_hour_price": 4}).findings
    assert (found.kind, found.expected_speedup) == ("input_bound", pytest.approx(2, rel=0.15))
    assert (found.saved_gpu_hours, found.saved_cost, found.saved_energy_J) == pytest.approx(
        (0.005, 0.02, 2200), rel=0.2
    )


@pytest.mark.parametrize(
    ("loader", "advice"),
    [
        (LoaderFacts(0, False, 16), "Give the DataLoader `num_workers="),
        (LoaderFacts(8, True, 8, 0, 10), "8 core(s) of this rank are full"),
        (LoaderFacts(2, True, 16, 0, 10), "where it has 2"),
        (LoaderFacts(4, False, 16, 10, 0), "anew for each epoch"),
    ],
)
def test_advice_knows_the_loaders_settings(tmp_path, loader, advice):
    assert advice in Run(tmp_path, job(loading_s=0.2), loader=loader).summary.findings[0].advice


def test_the_forecast_allows_for_too_few_cores(tmp_path):
    (found,) = Run(tmp_path, job(loading_s=0.7), loader=LoaderFacts(0, False, 2)).summary.findings
    assert found.expected_speedup == pytest.approx(0.8 / 0.35, rel=0.1)


def compared(tmp_path, first, second, per=None):
    jobs = {"first": first, "second": second}
    return compare([(name, Run(tmp_path, each, job_id=name).summary) for name, each in jobs.items()], per)


def test_a_shorter_job_that_uses_more_for_each_token_fails_the_gate(tmp_path):
    rows = compared(tmp_path, job(40), job(15, compute_s=0.113), "token")
    assert "different work" in rows[1].warnings[0]
    (failure,) = failed_gates(rows, 5, None, per="token")
    assert failed_gates(rows, 5, None) == [failure]
    assert "more energy per token" in failure
    assert rows[1].steady_energy_change_percent == pytest.approx(13, abs=1.5)
    assert "longer per token" in failed_gates(rows, None, None, max_slowdown=5, per="token")[0]


@pytest.mark.parametrize("seed", range(1, 6))
def test_noise_is_no_slowdown(tmp_path, seed):
    rows = compared(tmp_path, job(10, jitter=0.6), job(10, jitter=0.6, seed=seed), "step")
    assert failed_gates(rows, None, None, max_slowdown=0, per="step") == []
    assert "within the noise" in comparison_sentences(rows)[0]


def test_a_job_with_no_steps_never_passes_a_gate_on_speed(tmp_path):
    rows = compared(tmp_path, job(5), Job("h100").add(5, 1))
    assert "cannot judge" in failed_gates(rows, None, None, max_slowdown=50)[0]


def test_a_region_gives_a_credited_intensity(tmp_path):
    footprint = summarize(Run(tmp_path, job(5)).recording, Settings.parse({"carbon_region": "france"})).footprint
    assert 10 < footprint.carbon_g / footprint.energy_kWh < 100
    assert "France in 20" in footprint.counted
    with pytest.raises(ConfigError, match="France"):
        Settings.resolve({"carbon_region": "frnace"})


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("  login(token='hf_x', user=\"a'b\")  # or hf_y", 'login(token="...", user="...")'),
        ('key = """secret', 'key = "..."'),
        ('get(f"{a}\\"#b") + 1', 'get(f"...") + 1'),
    ],
)
def test_a_lines_text_has_no_string_or_comment(monkeypatch, line, shown):
    monkeypatch.setattr(linecache, "getlines", lambda *place: [line])
    assert Frame(types.SimpleNamespace(co_filename="train.py"), 1).source == shown


def test_a_gate_does_not_excuse_a_large_change_as_noise(tmp_path):
    uneven = job(3).add(3, 1).repeat(3, (0.1, 1, FORWARD), counts=COUNTS)
    rows = compared(tmp_path, job(6), uneven, "step")
    assert "cannot be told apart" in comparison_sentences(rows)[0]
    assert "measure for longer" in failed_gates(rows, None, None, max_slowdown=0, per="step")[0]


def test_a_short_job_proves_a_finding_gone_only_if_it_is_busy(tmp_path):
    assert compared(tmp_path / "a", job(loading_s=0.3), job(3))[1].mended[0].kind == "input_bound"
    unclear = compared(tmp_path / "b", job(loading_s=0.3), job(2, loading_s=0.05))[1]
    assert (unclear.mended, "too little of second" in unclear.warnings[-1]) == ([], True)
