"""A damaged recording gives its figures with a note, or a quick message that names the file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from itwin_profile.analysis.summary import summarize
from itwin_profile.cli import app
from itwin_profile.errors import RecordingError
from itwin_profile.recording import samples
from itwin_profile.recording.reader import open_recording
from tests.support.damage import damage, read_in_every_way
from tests.support.fake_clock import Run, draw_steps
from tests.support.recordings import EPOCH_START, write_call

RELEASED = Path(__file__).parents[1] / "data/released/job"


@pytest.fixture(scope="module")
def with_excerpts(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("steps"), draw_steps("h100", 3, counts=(32, 0, 0))).recording.folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def listed(savedir):
    return json.loads(CliRunner().invoke(app, ["list", str(savedir), "--json"], catch_exceptions=False).stdout)


@pytest.mark.parametrize("seed", range(60))
def test_any_damage_gives_figures_or_names_the_file(tmp_path, with_excerpts, seed):
    job = shutil.copytree(RELEASED if seed % 2 else with_excerpts, tmp_path / "job")
    damage(job, seed)
    try:
        summary, passes_gate = read_in_every_way(job)
    except RecordingError as error:
        assert str(job) in str(error)
    else:
        assert (summary.gpu_energy_J or 0) >= 0
        assert summary.complete or (summary.quality and not passes_gate)


@pytest.mark.parametrize(
    "columns",
    [{"energy_J": np.r_[1:20, np.inf]}, {"energy_J": -np.arange(1.0, 21)}, {"elapsed_s": np.r_[1:9, np.nan, 10:21]}],
)
def test_impossible_values_are_noted_and_fail_a_gate(tmp_path, columns):
    files = write_call(tmp_path / "job", columns=columns)
    summary, passes_gate = read_in_every_way(tmp_path / "job")
    assert (summary.complete, passes_gate) == (False, False)
    assert f"{files.samples.name} is damaged" in summary.quality[0]


@pytest.mark.parametrize("part", ["samples", "profile"])
def test_a_zeroed_header_or_profile_is_not_complete(tmp_path, part):
    path = getattr(write_call(tmp_path / "job"), part)
    path.write_bytes(bytes(20) + path.read_bytes()[20:])
    summary, passes_gate = read_in_every_way(tmp_path / "job")
    assert (summary.complete, passes_gate) == (False, False)
    assert path.name in summary.quality[0]


@pytest.mark.parametrize(("part", "size"), [("events", 6 * 10**9), ("samples", 6 * 10**9), ("events", 10**9)])
def test_gigabytes_of_zeros_are_refused_by_name(tmp_path, part, size):
    path = getattr(write_call(tmp_path / "job"), part)
    os.truncate(path, 0)
    os.truncate(path, size)
    with pytest.raises(RecordingError, match=path.name):
        open_recording(tmp_path / "job")


def test_a_billion_ranks_are_refused_by_name(tmp_path):
    files = write_call(tmp_path / "job", world_size=10**9)
    with pytest.raises(RecordingError, match=files.events.name):
        open_recording(tmp_path / "job")


def test_unknown_keys_kinds_and_columns_are_ignored(tmp_path):
    site = {"site": ["host", "f", "a.py:1", ""], "totals": {"seconds": 5, "later": 1}}
    news = [
        {"event": "later"},
        {"event": "log", "type": "Later"},
        {"event": "log", "type": "Tags", "values": {}, "x": 1},
    ]
    files = write_call(tmp_path / "job", profile={"sites": [site]}, extra_events=news)
    edit(files.events, '"rank":{', '"rank":{"later":1,')
    edit(files.events, '"job":{', '"job":{"later":1,')
    rows = open_recording(tmp_path / "job").calls[0].rows()
    header = json.dumps({"format": 1, "columns": {**samples.COLUMN_CODES, "fan_percent": "f"}})
    files.samples.write_bytes(f"{header}\n".encode() + b"".join(row.tobytes() + bytes(4) for row in rows))
    summary, passes_gate = read_in_every_way(tmp_path / "job")
    assert (summary.complete, passes_gate, summary.gpu_energy_J, summary.time_spent[0].seconds) == (True, True, 6000, 5)


@pytest.mark.parametrize("change", [('"format":2', '"format":99'), ('"pid":', '"pod":'), ('{"event"', "junk")])
def test_a_bad_job_in_a_savedir_is_named_and_skipped(tmp_path, capsys, change):
    write_call(tmp_path / "good")
    edit(write_call(tmp_path / "bad", start=EPOCH_START + 100).events, *change)
    assert open_recording(tmp_path).job_id == "good"
    assert "skipping the job bad" in capsys.readouterr().err
    assert [job["job_id"] for job in listed(tmp_path)["jobs"]] == ["good"]


def test_links_and_copies_count_once(tmp_path):
    files = write_call(tmp_path / "job", profile={"steps": 7})
    (tmp_path / "latest").symlink_to("job")
    shutil.copytree(tmp_path / "job", tmp_path / "backup")
    shutil.copytree(files.folder, tmp_path / "job/rank-00000 (copy)")
    for path in list(files.folder.iterdir()):
        shutil.copy(path, path.with_name(f"copy-of-{path.name}"))
    assert (summarize(open_recording(tmp_path / "job")).steps, open_recording(tmp_path).folder.name) == (7, "job")
    assert [each.files for each in open_recording(tmp_path / "job").calls] == [files]
    assert (len(listed(tmp_path)["jobs"]), listed(tmp_path)["total"]["gpu_energy_J"]) == (1, 6000)


def test_three_jobs_on_one_gpu_at_once_count_it_once(tmp_path):
    for number in range(3):
        write_call(tmp_path / f"job-{number}", start=EPOCH_START + 5 * number)
    total = listed(tmp_path)["total"]
    assert (total["gpu_energy_J"], total["gpu_hours"]) == pytest.approx((300 * 30, 30 / 3600))
