"""Quirks of the drivers' bindings that the simulated drivers do not have."""

import sys
from unittest import mock

import pytest

from itwin_profile.backends import amd
from itwin_profile.backends.base import Device, Sensor
from itwin_profile.backends.nvidia import NvidiaBackend


@pytest.fixture
def nvml(monkeypatch):
    nvml = mock.MagicMock(NVMLError=LookupError)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    return nvml


def test_old_bindings_give_bytes(nvml):
    nvml.nvmlSystemGetDriverVersion.return_value = b"470.82"
    assert NvidiaBackend().driver_version() == "470.82"


def test_a_waking_laptops_spike_is_no_reading_and_its_boost_is(nvml):
    nvml.nvmlDeviceGetPowerUsage.side_effect = [590_000, 175_000]
    laptop = Device("GPU-0", "a laptop's GPU", 0, default_power_limit_W=80)
    assert [NvidiaBackend().read_sensor(laptop, Sensor.POWER) for _ in range(2)] == [None, 175]


def test_rocms_own_amdsmi_comes_before_pypis(tmp_path, monkeypatch):
    (package := tmp_path / "share/amd_smi/amdsmi").mkdir(parents=True)
    (package / "__init__.py").write_text("IS_ROCMS = True")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with mock.patch.dict(sys.modules):
        sys.modules.pop("amdsmi", None)
        assert amd._import_amdsmi.__wrapped__().IS_ROCMS
    assert str(package.parent) not in sys.path
