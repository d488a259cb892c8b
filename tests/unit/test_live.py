"""Following a recording as it grows: its figures and its states."""

import math
import time
from pathlib import Path

import numpy as np
import pytest

from itwin_profile.analysis.live import LiveJob, State
from itwin_profile.analysis.summary import summarize
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.recording import events, samples
from itwin_profile.recording.layout import StreamFiles, rank_folder
from itwin_profile.recording.reader import open_recording
from itwin_profile.views.live_figures import gpu_lines


class GrowingJob:
    """One rank with two GPUs, on another machine, written by hand a second at a time."""

    def __init__(self, folder):
        self.files, self.elapsed_s, self._energy_J = StreamFiles(rank_folder(folder, 0), "call"), 0, 0.0
        self.files.folder.mkdir(parents=True)
        self.start = events.Start("measurement", JobIdentity(folder.name), Rank(), time.time(), "elsewhere", 1, "ddp")
        self.event(**self.start.to_event())
        for number in (0, 1):
            facts = {"uuid": f"GPU-{number}", "name": "Simulated GPU", "sensor_uuid": None, "shared": None}
            self.event("device", number=number, index=number, **facts)
        self.event("phase", number=0, path="epoch")
        self._append(self.files.samples, samples.HEADER)

    @property
    def now(self):
        return self.start.unix_time + self.elapsed_s

    def event(self, event, **content):
        self._append(self.files.events, events.encode({"event": event, **content}))

    def grow(self, seconds, silent=(), flags=samples.Flag.NONE):
        intervals = []
        for self.elapsed_s in range(self.elapsed_s + 1, self.elapsed_s + seconds + 1):  # noqa: B020
            power_W = 300 + 100 * math.sin(self.elapsed_s / 7)
            self._energy_J += power_W
            empty = samples.Row(self.elapsed_s, duration_s=1, phase=0, flags=flags)
            empty = empty._replace(flags=flags | samples.Flag.WARMUP) if self.elapsed_s <= 5 else empty
            read = empty._replace(
                energy_J=self._energy_J, covered_s=1, power_W=power_W, utilization_percent=power_W / 4
            )
            rows = [(empty if device in silent else read)._replace(device=device) for device in (0, 1)]
            intervals.append(samples.ROW_FORMAT.pack_interval(rows))
        self._append(self.files.samples, b"".join(intervals))

    def _append(self, path, data):
        with path.open("ab") as file:
            file.write(data)


@pytest.fixture
def job(tmp_path):
    return GrowingJob(tmp_path / "job")


def test_condensed_figures_are_the_whole_recordings_and_their_size_is_bounded(job, tmp_path):
    live = LiveJob(tmp_path / "job")
    for seconds in (3, 700, 1, 400, 5000, 333, 14_000, 1):
        job.grow(seconds)
        followed, whole = live.refresh(job.now).summary, summarize(open_recording(tmp_path))
        assert (followed.gpu_energy_J, followed.duration_s) == (whole.gpu_energy_J, whole.duration_s)
        assert followed.gpu_utilization_percent == pytest.approx(whole.gpu_utilization_percent, rel=1e-5)
        assert [(gpu.coverage, gpu.gaps) for gpu in followed.gpus] == [(1.0, [])] * 2
    assert len(live.streams[0].rows) < 3000


def test_a_refresh_reads_only_what_is_new(job, tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    job.grow(20_000)
    job.event("log", type="Params", values={"long": "x" * 1_000_000})
    live = LiveJob(tmp_path / "job")
    live.refresh(job.now)
    job.grow(1)
    before = bytes_read()
    assert live.refresh(job.now).summary.duration_s == 20_001
    assert bytes_read() - before < 100_000 < job.files.samples.stat().st_size / 40


def test_torn_and_damaged_writes_are_neither_lost_nor_doubled(job, tmp_path):
    live = LiveJob(tmp_path / "job")
    job.grow(10)
    job._append(job.files.samples, bytes(4 * samples.ROW_FORMAT.row_bytes))
    job.grow(10)
    ending = events.encode({"event": "end", "outcome": "returned", "elapsed_s": 25})
    job._append(job.files.events, ending[:20])
    assert [live.refresh(job.now).state for _ in range(3)] == [State.LIVE] * 3
    job.grow(4)
    job._append(job.files.events, ending[20:])
    assert live.refresh(job.now).summary.duration_s == 24
    job.grow(1, flags=samples.Flag.FINAL)
    assert live.refresh(job.now).state == State.FINISHED
    assert list(live.streams[0].rows["elapsed_s"][::2]) == list(range(1, 26))


def test_states(job, tmp_path):
    assert LiveJob(tmp_path / "not yet").refresh().state == State.WAITING
    live = LiveJob(tmp_path / "job")
    assert live.refresh(job.now).state == State.WAITING
    job.grow(10)
    snapshot = live.refresh(job.now)
    assert (snapshot.state, snapshot.phase) == (State.LIVE, "epoch")
    assert snapshot.power_W == pytest.approx(2 * (300 + 100 * math.sin(10 / 7)))

    snapshot = live.refresh(job.now + 40)
    assert (snapshot.state, snapshot.detail) == (State.STALE, "No new reading for 40.0 s.")
    assert (snapshot.power_W, snapshot.utilization_percent, snapshot.phase) == (None, None, None)

    job.grow(40, silent=[1])
    snapshot = live.refresh(job.now)
    assert (snapshot.detail, snapshot.power_W) == ("No new reading from rank 0, GPU 1 for 40.0 s.", None)
    job.event("source", problem="Prometheus is away", is_down=True)
    assert (live.refresh(job.now).state, live.refresh(job.now).detail) == (State.SOURCE_DOWN, "Prometheus is away")

    job.event("source", problem=None, is_down=False)
    job.grow(5)
    assert live.refresh(job.now).state == State.LIVE
    breaks = {line.name: int(np.isnan(line.y).sum()) for line in gpu_lines(live.streams, False).data if line.showlegend}
    assert breaks == {"rank 0, GPU 0": 0, "rank 0, GPU 1": 1}


@pytest.mark.parametrize(("outcome", "state"), [("raised", State.FAILED), ("killed", State.STOPPED)])
def test_a_job_that_did_not_finish_is_not_called_finished(job, tmp_path, outcome, state):
    job.grow(9)
    job.grow(1, flags=samples.Flag.FINAL)
    job.event("end", outcome=outcome, elapsed_s=10)
    assert LiveJob(tmp_path / "job").refresh().state == state
