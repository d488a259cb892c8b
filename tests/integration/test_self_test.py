"""`doctor --self-test`: its judgement of the sensors, on the simulated driver. test_cuda.py runs all of it."""

import getpass
import socket

import pytest

from itwin_profile.cli.doctor.raw_readings import RawReadings
from itwin_profile.cli.doctor.self_test import judge_sensors
from tests.support.lab import ROOT


def test_without_a_gpu_it_says_what_it_needs(lab):
    assert "needs a GPU that torch can use" in lab.cli("doctor", "--self-test", exit_code=1).stderr


@pytest.mark.parametrize(
    ("card", "loaded"), [("h100", 0), pytest.param("geforce", 0, marks=pytest.mark.long), ("h100", 1)]
)
def test_it_passes_only_if_the_measured_gpu_is_the_loaded_one(lab, card, loaded):
    lab.gpus(2, card=card)
    checks = lab.run_program("self_test.py", loaded).told["checks"]
    failed = [text for _, passed, text in checks if passed is False]
    assert (failed == []) if loaded == 0 else ("torch uses" in failed[0])
    assert float(checks[0][2].split()[-2]) == pytest.approx(100, abs=15)  # the counter's period, in ms
    (path,) = lab.savedir.glob("self-test-*.json")
    text = path.read_text()
    assert len(text) < 150_000
    assert not [name for name in (socket.gethostname(), getpass.getuser(), str(lab.folder), "GPU-a") if name in text]
    replayed = [list(check) for check in judge_sensors(RawReadings.read(path))]
    assert replayed == checks[: len(replayed)]


def test_a_counter_that_includes_the_cpu_fails_it_on_any_card_but_a_grace_module():
    raw = RawReadings.read(ROOT / "tests/data/cards/simulated-h100.json")
    raw.passes = [
        [
            (name, at, seconds, 1.3 * value if name == "energy counter" else value)
            for name, at, seconds, value in readings
        ]
        for readings in raw.passes
    ]
    assert False in [check.passed for check in judge_sensors(raw)]
    raw.gpu_name = "NVIDIA GH200 480GB"
    assert False not in [check.passed for check in judge_sensors(raw)]
