"""Programs of drawn shapes behave as unmeasured under every entry point, and each gets one true result."""

import os

import pytest

from tests.support.drawn_programs import ENTRIES, ProgramRun, Shape
from tests.support.rules import check_rules

FIRST_SEED = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("DRAWN_PROGRAMS", 12)))
ONCE_WRONG = (10131, 10264)  # a launcher that is killed in the background; Ctrl-C before a thread's monitor


@pytest.mark.parametrize("seed", dict.fromkeys([*SEEDS, *ONCE_WRONG]))
def test_a_drawn_program(seed, tmp_path, tmp_path_factory, request):
    shape = Shape.draw(seed)
    print(shape)
    tracking_uri = None if shape.mlflow == "none" else request.getfixturevalue("shared_server").uri
    runs = {}
    for entry in ("bare", *(ENTRIES[seed % 2 :: 2] if os.environ.get("HALF_THE_ENTRIES") else ENTRIES)):
        runs[entry] = ProgramRun(shape, entry, tmp_path / entry, tmp_path_factory.getbasetemp(), tracking_uri)
        request.addfinalizer(runs[entry].lab.close)

    expected = runs.pop("bare").behaviour()
    assert "trained" in expected["output"]
    for entry, run in runs.items():
        print(entry)
        assert run.behaviour() == expected
        (job_folder,) = run.job_folders
        summary = run.lab.summary(job_folder)
        if shape.hides_its_status(entry):
            assert any("may have failed" in note for note in summary.quality)
            pytest.xfail("nothing tells the status of `raise SystemExit` in a process that nobody waits for")
        check_rules(summary, shape.truth(entry))
        if run.tracker and entry in ("run", "command"):
            totals_J = [found.data.metrics.get("job_gpu_energy_J") for found in run.tracker.runs()]
            assert pytest.approx(summary.gpu_energy_J, rel=0.001) in totals_J
