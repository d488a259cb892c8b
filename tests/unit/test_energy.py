"""Energy accounting and the update clock, on controlled time."""

import math
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from itwin_profile.backends.base import Sensor
from itwin_profile.recording.samples import Row
from itwin_profile.sampler.devices.energy import EnergyMeter
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import RawReading, SensorSchedule

FAULTS = st.lists(
    st.sampled_from(["fine"] * 8 + ["reset", "back", "jump", "no counter", "no power"]), min_size=5, max_size=200
)


@given(FAULTS, st.floats(50, 700))
def test_a_steady_load_is_never_miscounted_whatever_the_counter_does(faults, watts):
    meter, offset_J, totals = EnergyMeter(lambda *incident: None), 1e6, []
    for tick, fault in enumerate(["fine", *faults]):
        at = 100 + tick / 10
        offset_J = {"reset": -watts * at + tick, "back": offset_J - watts, "jump": offset_J + 1e5}.get(fault, offset_J)
        meter.add(at, None if fault == "no counter" else watts * at + offset_J, None if fault == "no power" else watts)
        totals.append(meter.totals_at(at))
    energies = [each.energy_J for each in totals]
    assert energies == sorted(energies)
    assert totals[-1].integrated_s <= totals[-1].covered_s <= len(faults) / 10 + 1e-6
    if "reset" not in faults:  # One reset straight after another looks like a GPU that draws 10 W.
        assert energies[-1] == pytest.approx(watts * totals[-1].covered_s, abs=1e-3)


@given(st.lists(st.floats(0, 700), min_size=3, max_size=60), st.lists(st.floats(0, 1), max_size=8))
def test_the_parts_of_a_span_add_up_to_the_counter(powers, cuts):
    meter, counter_J = EnergyMeter(lambda *incident: None), 0.0
    for tick, watts in enumerate([0.0, *powers]):
        counter_J += (watts + 1) / 10 * bool(tick)
        meter.add(tick / 10, counter_J, watts)
    at_cuts = [meter.totals_at(share * len(powers) / 10).energy_J for share in [0, *sorted(cuts), 1]]
    assert all(later >= earlier - 1e-9 for earlier, later in pairwise(at_cuts))
    assert at_cuts[-1] - at_cuts[0] == pytest.approx(counter_J)


def test_a_cut_at_a_change_of_load_gives_each_side_its_own_power():
    meter = EnergyMeter(lambda *incident: None)
    for tick in range(10):
        at = tick / 10
        meter.add(at, 600 * min(at, 0.43) + 70 * max(at - 0.43, 0), None)
    assert meter.totals_at(0.43).energy_J == pytest.approx(600 * 0.43)


@pytest.mark.parametrize("pause_s", [0.05, 0.15, 0.4])
def test_the_error_of_a_cut_allows_for_a_pause_while_the_counter_is_read_seldom(pause_s):
    def true_J(at):
        return 600 * at - 500 * min(at, pause_s)

    meter = EnergyMeter(lambda *incident: None)
    for tick in (0, *range(10, 20)):
        meter.add(tick / 10, true_J(tick / 10), None)
    error_J = meter.totals_at(pause_s).energy_J - true_J(pause_s)
    assert 20 < error_J <= meter.cut_error_J(pause_s) + 1e-6 < 1.5 * error_J


def test_jitter_in_a_steady_load_is_not_taken_for_a_pause():
    meter = EnergyMeter(lambda *incident: None)
    for tick in (0, *range(10, 20)):
        meter.add(tick / 10 + 0.01 * (tick == 15), 20.0 * tick, None)
    assert meter.cut_error_J(0.3) < 1


def test_power_is_not_integrated_across_a_silence():
    meter = EnergyMeter(lambda *incident: None)
    for at in (0, 1, 60, 61):
        meter.add(at, None, 200)
    assert meter.totals_at(61)[1:3] == (400, 2)


def follow(period_s, phase_s, seconds, lateness_s=0.0):
    """How many times a sensor that always changes is read, and by how much each update is misdated."""
    history, jitter = DeviceHistory(0, print), random.Random(0)
    schedule, now, errors, passes = SensorSchedule(history), 100.0, [], 0
    while now < 100 + seconds:
        update = math.floor((now - phase_s) / period_s)
        values = {Sensor.POWER: 300.0 + update % 7, Sensor.UTILIZATION: 50}
        schedule.observe(now, [RawReading(sensor, now, 2e-5, values.get(sensor)) for sensor in schedule.due(now)])
        errors += [abs(history.energy.settled_until - phase_s - update * period_s)] * (now > 105)
        now, passes = schedule.next_read_at() + 0.0002 + lateness_s * jitter.random() ** 4, passes + 1
    return passes, errors


@settings(max_examples=25)
@given(st.floats(0.09, 0.11), st.floats(0, 0.1))
def test_the_clock_dates_updates_to_milliseconds_with_few_extra_readings(period_s, phase_s):
    readings, errors = follow(period_s, phase_s, 60)
    assert max(errors) < 0.012
    assert readings < 60 * 14


@settings(max_examples=25)
@given(st.floats(0, 0.1))
def test_the_clock_holds_on_a_busy_machine(phase_s):
    _, errors = follow(0.1, phase_s, 60, lateness_s=0.03)
    assert sum(errors) / len(errors) < 0.008


@pytest.mark.parametrize("period_s", [0.001, 0.02, 1.0, 1e6])
def test_the_clock_stays_cheap_for_a_sensor_of_any_pace(period_s):
    assert 600 * 6 < follow(period_s, 0.0123, 600)[0] < 600 * 18


def test_rows_never_go_back_inside_a_long_segment_before_a_burst():
    history, row = DeviceHistory(0, print), Row(0.0, duration_s=1.0)
    for at, counter_J in ((0.0, 1.0), (2.05, 11.0), (2.15, 71.0)):
        history.energy.add(at, counter_J, None)
    first = history.fill(row._replace(elapsed_s=1.0), origin=0.0)
    second = history.fill(row._replace(elapsed_s=2.0, energy_J=first.energy_J), origin=0.0)
    assert 0 < first.energy_J <= second.energy_J <= 10
