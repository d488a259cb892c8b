"""The format: it opens however it was cut, and what a release wrote stays readable."""

import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from itwin_profile.analysis.summary import summarize
from itwin_profile.delivery.cursor import RecordingCursor
from itwin_profile.errors import RecordingError
from itwin_profile.loggers.entries import Metrics
from itwin_profile.recording.files import AppendBuffer
from itwin_profile.recording.reader import open_recording
from tests.support.recordings import EPOCH_START, write_call

FORMAT_1 = Path(__file__).parents[1] / "data/format-1"


def points(stream):
    batches = RecordingCursor.of_stream(stream).batches(has_ended=True)
    return [entry for batch, _ in batches for entry in batch if isinstance(entry, Metrics) and entry.axis == "time"]


def test_format_1_opens_whole():
    """Recorded on the simulated driver. Never regenerate it: it stands for the recordings that users have."""
    summary = summarize(open_recording(FORMAT_1)).to_dict()
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    assert {key: summary[key] for key in expected["summary"]} == expected["summary"]
    assert [[phase["path"], phase["count"], phase["gpu_energy_J"]] for phase in summary["phases"]] == expected["phases"]
    assert [point.values["gpu_energy_J"] for point in points(open_recording(FORMAT_1).calls[0])] == expected["energy_J"]


@given(st.lists(st.floats(0, 1), min_size=3, max_size=3), st.booleans())
def test_files_cut_at_any_byte_open_and_give_a_prefix(tmp_path_factory, shares, zero_filled):
    job = shutil.copytree(FORMAT_1, tmp_path_factory.mktemp("cut") / "job")
    whole = open_recording(FORMAT_1)
    for path, share in zip(sorted(job.glob("rank-*/*.*")), shares, strict=True):
        data = path.read_bytes()
        kept = data[: round(share * len(data))]
        path.write_bytes(kept.ljust(len(data), b"\0") if zero_filled else kept)
    recording = open_recording(job)
    summary = summarize(recording)
    json.dumps(summary.to_dict(), allow_nan=False)
    assert (summary.gpu_energy_J or 0) <= summarize(whole).gpu_energy_J
    assert not summary.complete or summary.gpu_energy_J == summarize(whole).gpu_energy_J
    for stream in recording.calls:
        assert [point[:3] for point in points(stream)] == [point[:3] for point in points(whole.calls[0])][
            : len(points(stream))
        ]


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    files = write_call(tmp_path / "job")
    files.events.write_text(files.events.read_text().replace('"format":2', '"format":99'))
    with pytest.raises(RecordingError, match="upgrade itwin-profile"):
        open_recording(tmp_path / "job")


def test_a_savedir_means_its_newest_job(tmp_path):
    write_call(tmp_path / "a", start=EPOCH_START + 100)
    write_call(tmp_path / "b")
    assert open_recording(tmp_path).job_id == "a"


def test_a_journal_catches_up_when_the_disk_takes_writes_again(tmp_path):
    obstacle = tmp_path / "folder"
    obstacle.touch()
    journal = AppendBuffer(obstacle / "file")
    journal.append(b"first ")
    assert journal.read(0, 100) == b""  # The disk gets it first,
    with pytest.raises(OSError, match="folder"):
        journal.flush()
    assert journal.read(0, 100) == b"first "  # unless it will not.
    obstacle.unlink()
    journal.append(b"x" * 100_000)
    journal.flush()
    assert journal.read(0, 200_000) == journal.path.read_bytes() == b"first " + b"x" * 100_000


def test_a_backlog_of_hours_is_delivered_in_flat_memory(tmp_path):
    write_call(tmp_path / "job", seconds=3 * 3600)
    feed = RecordingCursor.of_stream(open_recording(tmp_path / "job").calls[0])
    tracemalloc.start()
    delivered = sum(len(batch) for batch, _ in feed.batches(has_ended=True))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert delivered == 3 * 3600
    assert peak_bytes < 6e6


def test_overlapping_and_resumed_calls_count_each_gpu_once(tmp_path):
    job = tmp_path / "job"
    write_call(job, 0, 2, seconds=10, power_W=100, gpu=0)
    write_call(job, 1, 2, seconds=10, power_W=100, gpu=0, start=EPOCH_START + 5)
    write_call(job, 0, 2, seconds=10, power_W=200, gpu=1, start=EPOCH_START + 3600)
    summary = summarize(open_recording(job))
    assert (summary.gpu_energy_J, summary.duration_s) == (1500 + 2000, 25)
    assert (summary.missing_ranks, summary.complete) == ([1], False)
    assert "no recording from rank 1" in summary.quality[0]
