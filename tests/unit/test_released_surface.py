"""What the released manuals show still works. `tests/data/released` and `b8645e7` were made by releases."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from itwin_profile.cli import app
from tests.support import surface
from tests.support.recordings import backdate

RELEASED = Path(__file__).parents[1] / "data/released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
JOB = str(RELEASED / "job")


def output_of(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


CORRECTED = ("idle", "verdict", "findings")


@pytest.mark.parametrize("name", SURFACE["names"])
def test_every_released_call_still_works(name):
    now = surface.describe(name)
    for member, released in SURFACE["names"][name].items():
        assert member in now
        if released is not None:
            positional = [each.rstrip("=") for each in released if not each.startswith("*")]
            assert [each.rstrip("=") for each in now[member][: len(positional)]] == positional, member
            assert all(each in now[member] or f"{each}=" in now[member] for each in released), member
            assert all(each.endswith("=") for each in set(now[member]) - set(released)), member


def test_every_released_command_and_flag_is_there():
    now = surface.commands()
    assert {name: set(flags) - set(now[name]) for name, flags in SURFACE["commands"].items()} == {
        name: set() for name in SURFACE["commands"]
    }


@pytest.mark.parametrize("command", [("summary", JOB), ("list", str(RELEASED)), ("compare", JOB, JOB)])
def test_every_released_json_key_is_there(command):
    assert set(SURFACE["json_keys"][command[0]]) <= surface.json_keys(json.loads(output_of(*command, "--json")))


def test_the_export_keeps_its_columns(tmp_path):
    output_of("export", JOB, "-o", str(tmp_path / "job.csv"))
    with (tmp_path / "job.csv").open() as file:
        assert next(csv.reader(file))[: len(SURFACE["export_columns"])] == SURFACE["export_columns"]


@pytest.mark.parametrize("folder", ["released", "b8645e7/sweep", "b8645e7/ranks", "b8645e7/killed"])
def test_a_released_recording_opens_with_the_same_figures(tmp_path, folder):
    def figures(value):
        """Less the estimates and sentences that later releases have corrected."""
        if isinstance(value, dict):
            return {key: figures(each) for key, each in value.items() if key not in CORRECTED}
        return [figures(each) for each in value] if isinstance(value, list) else value

    def like(value, model):
        if isinstance(model, dict):
            return {key: like(value[key], each) for key, each in model.items()}
        return [like(*pair) for pair in zip(value, model, strict=True)] if isinstance(model, list) else value

    released = figures(json.loads((RELEASED.parent / folder / "summary.json").read_text()))
    for whole_call in (released, *released["ranks"], *released["gpus"]):  # Its mean now takes in the warm-up.
        for key in [key for key in whole_call if "utilization" in key]:
            del whole_call[key]
    backdate(job := shutil.copytree(RELEASED.parent / folder / "job", tmp_path / "job"))
    now = json.loads(output_of("summary", str(job), "--json"))
    assert like(now, released) == released


def test_a_released_classifier_loads_and_predicts():
    from sklearn.datasets import load_iris

    classifier = pickle.loads((RELEASED / "classifier.pickle").read_bytes())
    assert classifier.score(*load_iris(return_X_y=True)) == 0.98
    assert classifier.summary_.to_dict()["samples"] == 4500
