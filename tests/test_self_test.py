"""`doctor --self-test`: on a real GPU where there is one, and its judgement on the simulated driver."""

import pytest

from tests.support.lab import nvidia_uuid


@pytest.mark.gpu
def test_on_a_real_gpu(lab):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    del lab.env["CUDA_VISIBLE_DEVICES"]
    text = lab.cli("doctor", "--self-test").stdout
    assert "of idleness planted" in text
    assert lab.summary().gpu_energy_J > 0


def test_without_a_gpu_it_says_what_it_needs(lab):
    assert "needs a GPU that torch can use" in lab.cli("doctor", "--self-test", exit_code=1).stderr


@pytest.mark.parametrize("loaded", [0, 1])
def test_it_passes_only_if_the_measured_gpu_is_the_loaded_one(lab, loaded):
    lab.gpus(2)
    checks = lab.run(f"""
        import simgpu, threading, types
        from itwin_profile.diagnosis.self_test import run_self_test
        from itwin_profile.messages import TorchDevice
        from itwin_profile.settings import Settings
        from scripted import tell
        load = types.SimpleNamespace(device=TorchDevice(0, "{nvidia_uuid(loaded)}", None), work=simgpu.boards()[{loaded}].work)
        checks = []  # On a thread, so that as under `doctor` no line of this script is on the stack.
        thread = threading.Thread(target=checks.extend, args=[run_self_test(Settings.resolve({{}}), load, cycles=2)])
        thread.start(), thread.join(), tell(checks=checks)
    """).told["checks"]
    failed = [text for _, passed, text in checks if not passed]
    assert (failed == []) if loaded == 0 else ("torch uses" in failed[0])
    assert float(checks[0][2].split()[-2]) == pytest.approx(100, abs=15)  # the counter's period, in ms
