"""What `itwin-profile train` does with a wrong file or override."""

import pytest

from tests.support.lab import ROOT

QUICKSTART = ROOT / "configs/quickstart.yaml"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([ROOT / "configs/quikstart.yaml"], "there is no such file. Did you mean"),
        ([ROOT / "configs"], "cannot be read"),
        ([ROOT / "LICENSE"], "LICENSE"),
        ([QUICKSTART, "epochs"], "must have the form key=value"),
        ([QUICKSTART, "warmup_time=-1"], "warmup_time must be"),
    ],
)
def test_the_command_exits_with_2_before_any_run_is_made(lab, arguments, message):
    stderr = lab.cli("train", *arguments, exit_code=2).stderr
    assert message in stderr
    assert "Traceback" not in stderr
    assert not {"mllogs", "itwin-profile"} & {path.name for path in lab.folder.iterdir()}
