"""Sensors that are missing or wrong, and how right the energy is when they are not."""

import json

import numpy as np
import pytest

from tests.simgpu.simgpu import Fault

FINE = {"warmup_time": 0, "probing_interval": 0.5}
GPU_KEYS = {
    "gpu_power_W", "gpu_utilization_percent", "gpu_energy_J", "gpu_memory_used_MiB", "gpu_temperature_C",
    "gpu_sm_clock_MHz", "gpu_throttled",
}  # fmt: skip


def measure(lab, work=("sleep", 2), settings=FINE):
    result = lab.run_program("sensors/measure.py", json.dumps(settings), *work)
    return result, result.told["series"], lab.summary().gpus[0]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_every_sensor_in_its_unit(lab, vendor):
    (board,) = lab.gpus(1, vendor, watts=[280])
    board.celsius, board.throttle, board.limit_watts = 61, 0x4, 280
    result, series, gpu = measure(lab, ("sleep", 10), {"warmup_time": 0})
    assert {key for key in series if key.startswith("gpu_")} == GPU_KEYS
    expected = {"power_W": 280, "utilization_percent": 80, "memory_used_MiB": 1024, "temperature_C": 61, "throttled": 1}
    assert {key: series[f"gpu_{key}"][2] for key in expected} == pytest.approx(expected, rel=0.05)
    assert gpu.energy_J == pytest.approx(280 * result.told["true_s"], rel=0.02)
    assert sum(series["gpu_power_W"]) == pytest.approx(gpu.energy_J, rel=0.05)
    assert (gpu.energy_method, gpu.coverage, gpu.quality) == ("counter", pytest.approx(1, abs=0.01), [])


def test_a_short_bursty_job_at_the_defaults_logs_what_it_saw(lab):
    lab.gpus()
    result, series, gpu = measure(lab, ("work_in_bursts", 3), settings={})
    assert series["gpu_energy_J"][-1] == pytest.approx(result.told["true_J"], rel=0.05)
    assert len(series["gpu_power_W"]) == round(gpu.duration_s)


def test_warm_up_stays_out_of_the_series_but_in_the_energy(lab):
    lab.gpus()
    result, series, gpu = measure(
        lab, ["rest_then_work"], {"warmup_time": 2, "log_interval": 2, "probing_interval": 0.5}
    )
    assert series["probing_interval"] == ["2"]
    assert series["gpu_power_W"][0] == pytest.approx(600, rel=0.05)
    assert series["gpu_utilization_percent"][0] > 95 > gpu.utilization_percent + 15
    assert series["gpu_energy_J"][-1] == pytest.approx(result.told["true_J"], rel=0.03)


@pytest.mark.parametrize(
    ("faults", "absent", "method"),
    [
        (Fault.NO_POWER, set(), "counter"),  # The counter gives the power.
        (Fault.NO_MEMORY, {"gpu_memory_used_MiB"}, "counter"),
        (Fault.NO_POWER | Fault.NO_ENERGY, {"gpu_power_W", "gpu_energy_J"}, "unavailable"),
        (
            Fault.NO_POWER | Fault.NO_ENERGY | Fault.NO_UTIL | Fault.NO_MEMORY,
            {"gpu_power_W", "gpu_energy_J", "gpu_utilization_percent", "gpu_memory_used_MiB"},
            "unavailable",
        ),
    ],
    ids=["power", "memory", "power and counter", "everything"],
)
def test_a_missing_sensor_is_absent_with_one_warning(lab, faults, absent, method):
    lab.gpus(watts=[200])[0].faults = faults
    result, series, gpu = measure(lab)
    assert GPU_KEYS - set(series) == absent
    assert (gpu.energy_method, gpu.energy_J is None) == (method, method == "unavailable")
    assert result.stderr.count("gives no") == result.stderr.count("Not Supported") == 1


@pytest.mark.parametrize(
    ("vendor", "faults"),
    [
        ("nvidia", Fault.NO_ENERGY),
        ("nvidia", Fault.NO_ENERGY | Fault.NO_INSTANT),
        ("nvidia", Fault.STUCK_COUNTER),
        ("amd", Fault.NO_ENERGY | Fault.NO_AVERAGE),
        ("amd", Fault.NO_ENERGY | Fault.NO_INSTANT),
    ],
    ids=str,
)
def test_without_a_working_counter_power_is_integrated(lab, vendor, faults):
    (board,) = lab.gpus(1, vendor, watts=[250])
    board.faults = faults
    result, series, gpu = measure(lab, ("sleep", 6))
    assert (gpu.energy_method, gpu.energy_J) == ("integrated", pytest.approx(result.told["true_J"], rel=0.03))
    assert series["gpu_power_W"] == pytest.approx([250] * len(series["gpu_power_W"]), rel=board.card.noise)
    assert ("stands still" in result.stderr) == (faults == Fault.STUCK_COUNTER)


@pytest.mark.parametrize(
    ("event", "note"),
    [
        (["reset_counter"], "went back"),
        (["shift_counter", -150], "went back"),
        (["shift_counter", 10**6], "jumped"),
    ],
)
def test_a_counter_that_slips_is_bridged_and_reported(lab, event, note):
    lab.gpus(watts=[250])
    result, _, gpu = measure(lab, event)
    assert (gpu.energy_method, gpu.energy_J) == ("mixed", pytest.approx(result.told["true_J"], rel=0.03))
    assert note in " ".join(gpu.quality)


def test_a_counter_that_disagrees_with_the_power_is_used_and_flagged(lab):
    lab.gpus(watts=[200])
    _, _, gpu = measure(lab, ("inflate_counter", 100))
    assert (gpu.energy_method, gpu.sensors_disagree) == ("counter", True)
    assert gpu.energy_J / gpu.power_sensor_energy_J == pytest.approx(1.5, rel=0.1)
    assert "the counter, which is used" in gpu.quality[0]


@pytest.mark.parametrize("faults", [Fault.NONE, Fault.NO_GPM], ids=str)
def test_activity_on_request(lab, faults):
    lab.gpus(watts=[200])[0].faults = faults
    result, series, _ = measure(lab, settings={"warmup_time": 0, "probing_interval": 0.5, "extra_metrics": True})
    activity = [series.get(f"gpu_{unit}_activity_percent", [None])[-1] for unit in ("sm", "tensor", "dram")]
    assert activity == ([None] * 3 if faults else pytest.approx([40, 20, 8]))
    assert ("GPM needs Hopper" in result.stderr) == bool(faults)


def test_the_grid_does_not_drift(lab):
    lab.gpus(watts=[200])
    measure(lab, settings={"warmup_time": 0.12, "probing_interval": 0.05})
    ends = lab.recording().calls[0].rows()["elapsed_s"][:-1]
    assert ends == pytest.approx(0.02 + 0.05 * np.arange(len(ends)))
