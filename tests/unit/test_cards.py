"""Energy on cards whose sensors are slow, noisy or spoiled by reading, on a fake clock."""

import math
import random
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from itwin_profile.backends.base import Sensor
from itwin_profile.cli.doctor.raw_readings import RawReadings
from itwin_profile.cli.doctor.self_test import judge_sensors
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import SensorSchedule
from itwin_profile.sampler.protocol import Span
from itwin_profile.timeline.usage import between
from itwin_profile.views.tables import totals
from tests.support.fake_clock import START, Job, Run, Sensors, card_like, draw_card
from tests.support.traces import read_trace


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("card", "error"), [("h100", 0.01), ("a100", 0.01), ("v100", 0.01), ("geforce", 0.03)])
def test_a_bursty_job_is_measured_without_spoiling_the_counter(tmp_path, card, error, seed):
    run = Run(tmp_path, Job(card).bursts(30, seed), seed, late_s=0.03 * (seed == 2))
    assert run.gpu.energy_J == pytest.approx(run.job.true_J, rel=error)
    assert run.gpu.min_energy_J <= run.job.true_J <= run.gpu.max_energy_J
    assert run.sensors.lost_J < 0.03 * run.job.true_J
    assert run.sensors.cpu_s < 0.006 * 30
    assert (run.gpu.energy_method, run.gpu.coverage, run.gpu.quality) == ("counter", 1, [])


@pytest.mark.parametrize("seed", range(40))
def test_on_any_card_the_energy_is_close_or_its_range_holds_the_truth(tmp_path, seed):
    card = draw_card(seed)
    power_window_s = random.Random(seed).choice([1, 1, card.instant_window])
    run = Run(tmp_path, Job(card).bursts(30, seed), seed, late_s=0.02 * (seed % 2), power_window_s=power_window_s)
    gpu, true_J = run.gpu, run.job.true_J
    assert abs(gpu.energy_J / true_J - 1) < 0.03 or gpu.min_energy_J <= true_J <= gpu.max_energy_J
    assert gpu.max_energy_J - gpu.min_energy_J < 0.4 * true_J


@pytest.mark.parametrize(("seed", "seconds", "starved_s"), [(17, 0.55, 0), (17, 3, 0), (39, 1.55, 0.3)])
def test_the_range_of_a_steady_call_allows_for_a_reading_that_is_dated_wrongly(tmp_path, seed, seconds, starved_s):
    run = Run(tmp_path, Job("h100").add(seconds), seed, frozen=(START, START + starved_s))
    assert run.gpu.min_energy_J <= run.job.true_J <= run.gpu.max_energy_J


@pytest.mark.parametrize("card", ["ideal", "h100", "a100", "geforce"])
def test_periods_windows_and_costs_are_learnt(tmp_path, card):
    job = Job(card).bursts(8).repeat(30, (2.31, 1.0), (2.57, 0.0))
    gpu, card = Run(tmp_path, job).gpu, job.card
    assert gpu.sensors.power_period_s == pytest.approx(card.period, rel=0.005)
    assert gpu.sensors.utilization_period_s == pytest.approx(card.util_period, rel=0.02)
    assert gpu.sensors.utilization_window_s == pytest.approx(card.util_window, rel=0.15)
    assert gpu.sensors.power_window_s == 1
    assert gpu.sensors.read_cost_s["energy counter"] == pytest.approx(card.call_seconds, abs=1e-4)
    assert gpu.sensors.reads_instant_power == (not card.call_seconds)
    assert gpu.idle_power_W == pytest.approx(card.idle_watts, rel=0.02)


@pytest.mark.parametrize("lost_per_read", [0.003, 0.013, 0.04])
def test_harm_from_cheap_reads_is_noticed_and_reading_slows_down(tmp_path, lost_per_read):
    run = Run(tmp_path, Job(card_like("h100", lost_per_read=lost_per_read)).bursts(300))
    assert run.gpu.sensors.reads_lower_counter
    assert run.sensors.lost_J < 0.025 * run.job.true_J
    assert run.gpu.energy_J == pytest.approx(run.job.true_J, rel=0.025)


def test_the_search_for_a_lossy_counters_period_is_no_baseline_for_fast_reads(tmp_path):
    run = Run(tmp_path, Job(card_like("h100", lost_per_read=0.017, noise=0)).add(3).bursts(60))
    assert run.gpu.energy_J == pytest.approx(run.job.true_J, rel=0.03)


def test_reading_begins_gently(tmp_path):
    run = Run(tmp_path, Job(card_like("h100", lost_per_read=0.013)).add(0.7, 1))
    assert run.sensors.reads[Sensor.COUNTER] <= 5
    assert run.sensors.reads[Sensor.INSTANT_POWER] == 0


def test_a_difference_in_gain_is_not_taken_for_harm(tmp_path):
    sensors = Run(tmp_path, Job("h100").bursts(60), gain=0.95).gpu.sensors
    assert (sensors.reads_lower_counter, sensors.counter_read_period_s) == (False, 0.1)
    assert sensors.counter_to_power == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("seconds", [0.5, 20])
def test_a_counter_that_runs_a_hundred_times_too_slowly_is_not_used(tmp_path, seconds):
    run = Run(tmp_path, Job("h100").add(seconds, 0.5, watts=122), gain=0.01)
    assert (run.gpu.energy_method, run.gpu.energy_J) == ("integrated", pytest.approx(run.job.true_J, rel=0.02))
    assert "the energy counter gives 1% of what the power sensor does" in " ".join(run.gpu.quality)


def test_a_counter_that_another_reader_spoils_is_given_up(tmp_path):
    run = Run(tmp_path, Job("geforce").bursts(120), other_reads_per_s=20)
    assert run.gpu.energy_method == "mixed"
    assert run.gpu.energy_J == pytest.approx(run.job.true_J, rel=0.03)


def epochs_job(card, count, seconds):
    """Epochs of 600 J, with pauses between them."""
    job = Job(card)
    for number in range(count):
        job.spans.append(Span(("epoch",), number, job.end, job.end + seconds, 1, 0, 0))
        job.add(seconds, 1.0, watts=600 / seconds).add(0.13)
    return job


@pytest.mark.parametrize("fault", ["lost", "frozen"])
@pytest.mark.parametrize(("card", "seconds"), [("h100", 1.0), ("geforce", 2.0)])
def test_no_epoch_gets_energy_from_a_gap(tmp_path, card, seconds, fault):
    run = Run(tmp_path, epochs_job(card, 20, seconds), **{fault: (START + 5.3, START + 12.3)})
    energies_J = [epoch.gpu_energy_J for epoch in run.summary.epochs]
    known_J = [energy_J for energy_J in energies_J if energy_J is not None]
    assert len(energies_J) == 20
    assert 10 <= len(known_J) <= 17
    assert known_J == pytest.approx([600] * len(known_J), rel=0.07)
    assert run.gpu.energy_J == pytest.approx(run.job.true_J, rel=0.03)  # The counter bridges the gap for the total.


def test_the_first_epochs_of_a_sampler_that_starts_late_have_their_own_energy_or_none():
    job, known_J = epochs_job("h100", 5, 1.0), []
    for seed in range(60):
        sensors, history, now = Sensors(job, seed), DeviceHistory(0, lambda *incident: None), START + 0.7 + seed / 140
        schedule = SensorSchedule(history)
        while now < job.end:
            schedule.observe(now, [sensors.read(sensor, now) for sensor in schedule.due(now)])
            now = schedule.next_read_at() + 1e-4
        usages = [between(history.cut(span.start), history.cut(span.end), 1.0) for span in job.spans[1:3]]
        known_J += [usage.span_energy_J for usage in usages if usage.span_energy_J]
    assert len(known_J) >= 60
    assert known_J == pytest.approx([600] * len(known_J), rel=0.05)


def test_an_epoch_that_outlasts_the_samplers_memory_keeps_its_energy(tmp_path):
    job = Job("h100").add(5)
    job.spans.append(Span(("epoch",), 0, job.end, job.end + 200, 1, 0, 0))
    (epoch,) = Run(tmp_path, job.add(200, 1.0, watts=600).add(1)).summary.epochs
    assert epoch.gpu_energy_J == pytest.approx(200 * 600, rel=0.001)


def test_no_interval_gets_energy_from_a_gap(tmp_path):
    job = Job("h100").add(4, 1, watts=300).add(6.4, 1, watts=700).add(5, 1, watts=300)
    run = Run(tmp_path, job, lost=(START + 3.7, START + 4.2), frozen=(START + 4.2, START + 10.5))
    powers_W = run.recording.calls[0].rows()["power_W"]
    assert 5 <= np.isnan(powers_W).sum() <= 8
    assert powers_W[~np.isnan(powers_W)] == pytest.approx(300, rel=0.05)


def test_the_time_after_a_gpu_is_lost_is_neither_busy_nor_idle(tmp_path):
    run = Run(tmp_path, Job("h100").add(14), lost=(START + 1.1, math.inf))
    summary = run.summary
    assert summary.verdict.startswith("GPU idle 100% of the 1.0 s that were measured")
    assert (summary.idle_s, summary.unmeasured_s) == pytest.approx((1, 13), abs=0.2)
    assert "covering 7% of the call" in run.closing_line or "covering 8% of the call" in run.closing_line
    assert all("(covers " in figure for _, figure in totals(summary)[1:3])


def test_a_suspension_is_a_gap_that_is_named(tmp_path):
    summary = Run(tmp_path, Job("h100").add(5, 1).add(40).add(5, 1), frozen=(START + 5, START + 45)).summary
    assert summary.gpus[0].gaps[0].seconds == pytest.approx(40, abs=1.1)
    assert summary.verdict.startswith("GPU busy") and "Nothing is known of the other 4" in summary.verdict
    assert sum(cause.seconds for cause in summary.idle) < 1


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("data/cards/*.json")), ids=lambda path: path.stem
)
def test_each_reported_card_passes_the_self_test(path):
    """To make a user's card a fixture, put the file from their `doctor --self-test` into that folder."""
    checks = list(judge_sensors(RawReadings.read(path)))
    assert [check.text for check in checks if check.passed is False] == []
    assert sum(check.passed is True for check in checks) >= 6


def replay_nvidia_smi(rows, times_s):
    raw = RawReadings("", "nvidia", None, None)
    for row, at in zip(rows, times_s, strict=True):
        power_W, percent = float(row["power.draw [W]"]), float(row["utilization.gpu [%]"])
        raw.passes.append([("power", at, 0.0, power_W), ("utilization", at, 0.0, percent)])
    return raw.replay()


@pytest.mark.parametrize(
    ("name", "error_percent"), [("a100_step", -5.7), ("a100_square_wave", -0.6), ("rtx3090_square_wave", -6.0)]
)
def test_real_power_readings_against_a_meter(name, error_percent):
    """docs/sensors.md states these errors. The recordings are those of Yang, Adamek and Armour."""
    rows = read_trace(f"yang_{name}.csv")
    driver, meter = ([row for row in rows if row["source"] == source] for source in ("nvidia-smi", "meter"))
    times_s, powers_W = np.array([(float(row["t_s"]), float(row["meter_W"])) for row in meter]).T
    replayed = replay_nvidia_smi(driver, [float(row["t_s"]) for row in driver])
    true_J = powers_W.mean() * (times_s[-1] - times_s[0])
    assert 100 * (replayed.energy_J(times_s[0], times_s[-1]) / true_J - 1) == pytest.approx(error_percent, abs=0.1)


def test_the_periods_of_a_real_a100_are_found():
    rows = read_trace("yang_a100_update_period.csv")
    times = [datetime.strptime(row["timestamp"], "%Y/%m/%d %H:%M:%S.%f") for row in rows]
    traits = replay_nvidia_smi(rows, [(each - times[0]).total_seconds() for each in times]).history.traits
    assert (traits.power_period_s, traits.utilization_period_s) == pytest.approx((0.10115, 0.2023), rel=0.01)


def test_a_phase_that_ends_while_the_counter_is_still_read_seldom_keeps_its_energy(tmp_path):
    """The counter is read once in the first second. A figure that is given at all is promised to within 5%."""
    energies_J = []
    for seed in range(6):
        job = Job("h100")
        for name, watts in (("heavy", 600), ("rest", 122), ("light", 250)):
            start = job.end
            job.spans.append(Span((name,), 0, start, job.add(1.03, 1.0, watts=watts).end, 0, 0, 0))
        phases = Run(tmp_path / str(seed), job, seed).summary.phases
        energies_J += [each.gpu_energy_J for each in phases if each.name == "rest" and each.gpu_energy_J is not None]
    assert energies_J == pytest.approx([1.03 * 122] * 6, rel=0.05)


def test_a_starved_sampler_leaves_out_the_energy_of_epochs_before_it_can_date_its_readings(tmp_path):
    for seed in range(40):
        job = Job("h100").add(0.01, 1.0, watts=600)
        for number in range(3):
            job.spans.append(Span(("epoch",), number, job.end, job.add(1.0, 1.0, watts=600).end, 0, 0, 0))
        run = Run(tmp_path / str(seed), job, seed, late_s=0.3, frozen=(1000.05, 1000.6))
        assert [epoch.gpu_energy_J for epoch in run.summary.epochs] == [None] * 3
        assert all(epoch.min_energy_J <= 600 <= epoch.max_energy_J for epoch in run.summary.epochs)
        assert run.gpu.min_energy_J <= job.true_J <= run.gpu.max_energy_J


def test_a_counter_that_is_read_late_in_its_pass_is_dated_by_its_own_read(tmp_path, monkeypatch):
    """A busy machine takes the core away between two reads."""
    read = Sensors.read

    def interrupted(sensors, sensor, at):
        pause_s = 0.06 * (sensor is Sensor.UTILIZATION and START < at < START + 0.15)
        return (reading := read(sensors, sensor, at))._replace(seconds=reading.seconds + pause_s)

    monkeypatch.setattr(Sensors, "read", interrupted)
    runs = [Run(tmp_path / str(seed), Job("h100").add(3, 0.8, watts=250), seed) for seed in range(15)]
    assert [run.gpu.energy_J for run in runs] == pytest.approx([750] * 15, rel=0.015)
