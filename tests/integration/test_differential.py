"""A measured program behaves as an unmeasured one, under every entry point."""

import sys

import pytest

from tests.support.waiting import wait_until

RUN = (sys.executable, "-m", "itwin_profile", "run", "--offline")
CASES = (
    *("pools", "joins_everything", "own_modules", "green_threads", "seeds", "recurses", "loses_its_folder"),
    *("leaves_at_once", "catches_an_exit"),
)


@pytest.mark.parametrize("case", CASES)
def test_output_and_exit_code_are_as_without_us(lab, case):
    lab.gpus(watts=[200])
    script = lab.copy_program("awkward.py", "project/awkward.py")
    for name in ("statistics", "secrets") * (case == "own_modules"):
        lab.write(f"project/{name}.py", "WHOSE = 'mine'")
    launches = {
        "run": [*RUN, script, case, "bare"],
        "command": [*RUN, "--", sys.executable, script, case, "bare"],
        "decorator": [sys.executable, script, case, "decorator"],
        "monitor": [sys.executable, script, case, "monitor"],
    }
    bare = lab.spawn(sys.executable, script, case, "bare")
    exit_code = bare.popen.wait()
    assert bare.stdout
    for entry, command in launches.items():
        expected_code = 0 if case == "green_threads" and command[-1] != "bare" else exit_code
        measured = lab.spawn(*command, ITWIN_PROFILE_SAVEDIR=lab.folder / entry).finish(expected_code)
        wait_until(lambda: not lab.processes(), "every helper to end")
        assert measured.stdout == bare.stdout, entry
        own_lines = [line for line in measured.stderr.splitlines() if not line.startswith("itwin-profile: ")]
        assert own_lines == bare.stderr.splitlines(), entry
        assert "training goes on" not in measured.stderr, entry
        summary = lab.summary(entry)
        assert summary.gpus[0].mean_power_W == pytest.approx(200, rel=0.05), entry
        assert not summary.failed or exit_code, entry


def test_a_deleted_working_directory_does_not_stop_training(lab):
    lab.gpus()
    result = lab.run_program("awkward.py", "loses_its_folder", "decorator", TMPDIR=lab.folder)
    assert result.stdout == "trained\n"
    assert f"recorded in {lab.folder}/itwin-profile-" in result.stderr


def test_a_script_that_ends_by_os_exit_still_gets_its_run(lab, server):
    lab.gpus(watts=[200])
    script = lab.copy_program("awkward.py", "awkward.py")
    lab.cli("run", "--experiment-name", lab.env["EXPERIMENT"], script, "leaves_at_once", "bare", exit_code=5)
    wait_until(lambda: not lab.processes(), "the sampler to deliver")
    assert server.job().data.metrics["job_gpu_energy_J"] > 250
