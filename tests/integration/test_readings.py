"""Readings for the user's own logging."""

import pytest

from tests.support.lab import nvidia_uuid
from tests.support.waiting import wait_until


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_stats_and_snapshots_follow_the_gpus_that_the_process_uses(lab, vendor):
    noise = lab.gpus(3, vendor, watts=[100, 200, 300])[0].card.noise
    told = lab.run_program(
        "readings/before_and_after_use.py", CUDA_VISIBLE_DEVICES="2,1,0", ITWIN_PROFILE_START_TIMEOUT=60
    ).told
    assert told["guessed"] == {
        "gpu_power_W": pytest.approx(300, rel=noise), "gpu_utilization_percent": 80, "gpu_memory_used_MiB": 1024,
        "gpu_temperature_C": 40, "gpu_sm_clock_MHz": 1980 if vendor == "nvidia" else 2100, "gpu_throttled": 0,
    }  # fmt: skip
    assert (told["both"]["gpu_power_W"], told["both"]["gpu1/gpu_power_W"]) == pytest.approx((500, 200), rel=noise)
    host, devices, processes = (told["snapshot"][part] for part in ("host", "devices", "processes"))
    assert [(each["index"], each["in_use"], each["power_limit_W"]) for each in devices] == [
        (2, True, 700),
        (1, True, 700),
        (0, False, 700),
    ]
    assert [(each["pid"], each["gpu_memory_MiB"], each["name"][:6]) for each in processes] == [
        (told["pid"], 1024, "python")
    ] * 2
    assert vendor == "amd" or processes[0]["gpu_uuid"] == nvidia_uuid(2)
    assert 0 < host["memory_used_MiB"] < host["memory_total_MiB"]
    assert not lab.processes()


@pytest.mark.parametrize("fault", ["CRASH", "HANG", "LOST"])
def test_a_drivers_fault_gives_no_readings_and_does_no_harm(lab, fault):
    lab.gpus()
    result = lab.run_program("readings/faulty_driver.py", fault, exit_code=-9)
    assert result.told["stats"] == [{}] * 50
    assert len(result.stderr.splitlines()) == 1
    wait_until(lambda: not lab.processes(), "the reader to leave")


def test_on_collect_gets_each_intervals_range_until_it_returns_false(lab):
    card = lab.gpus()[0].card
    told = lab.run_program("readings/collects_three_times.py").told
    assert [call["pid"] for call in told["calls"]] == [told["pid"]] * 3
    assert all(call["gpu_power_W/min"] <= call["gpu_power_W/mean"] <= call["gpu_power_W/max"] for call in told["calls"])
    whole_range = pytest.approx((card.idle_watts, 600), rel=card.noise)
    assert any((call["gpu_power_W/min"], call["gpu_power_W/max"]) == whole_range for call in told["calls"])
    assert told["calls"][0]["gpu_energy_J"] < told["calls"][2]["gpu_energy_J"]


def test_an_on_collect_that_raises_is_reported_once(lab):
    result = lab.run_program("readings/on_collect_raises.py")
    assert result.stderr.count("ZeroDivisionError") == 1
