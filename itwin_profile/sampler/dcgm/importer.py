"""Writes what Prometheus holds of a job as an ordinary recording, with no sampler in the job."""

import os
from dataclasses import replace
from datetime import datetime, timezone
from itertools import groupby
from pathlib import Path

from itwin_profile.backends.dcgm import DCGMBackend
from itwin_profile.backends.dcgm.backend import STALE_AFTER_S
from itwin_profile.backends.dcgm.reader import ExporterUpdate
from itwin_profile.backends.host import HostReading
from itwin_profile.common.log import Warn
from itwin_profile.common.ranks import JobIdentity, Rank
from itwin_profile.errors import RecordingError
from itwin_profile.loggers.entries import Tags
from itwin_profile.recording.events import Start
from itwin_profile.recording.layout import StreamFiles, new_id, rank_folder
from itwin_profile.recording.samples import NO_PHASE, Flag
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.sampler.dcgm.history import DCGMHistories, usual_period_s
from itwin_profile.sampler.devices.rows import RowMaker
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.settings import Settings

_NO_HOST = HostReading(None, None, None)
_GRID_SLACK = 0.05  # of a period. As the warm-up, it keeps a scrape that is a little late in its own step.


class PrometheusImporter:
    """Writes a stream for each pod; or for each node, where neither pods nor a namespace are selected."""

    def __init__(self, settings: Settings, since: float, warn: Warn) -> None:
        self._backend, self._since, self._warn = DCGMBackend(settings), since, warn
        selection = self._backend.selection
        self._by_pod = bool(selection.pods or selection.namespace)
        # From before the range, to tell whether its first scrape is an update or a repeat.
        self.reader = self._backend.reader(since - STALE_AFTER_S, self._by_pod)
        self.folder = Path(settings.savedir, settings.job_id or new_id())
        self._owners = list(selection.pods)  # in the order of their ranks
        self._waiting: dict[str, list[ExporterUpdate]] = {}
        self._streams: dict[str, _OwnerStream] = {}
        self._noted: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._streams

    def extend(self, until: float) -> None:
        """Record the updates up to `until`. After a `PrometheusError` it can be called again."""
        for page in self.reader.pages(until):
            for sample in page:
                if sample.unix_time >= self._since:
                    self._waiting.setdefault(sample.place.pod if self._by_pod else sample.place.node, []).append(sample)
            # One update spans no time, and does not tell the period.
            ready = [
                owner
                for owner, samples in sorted(self._waiting.items())
                if owner in self._streams or samples[-1].unix_time > samples[0].unix_time
            ]
            self._owners += [owner for owner in ready if owner not in self._owners]
            for owner in ready:
                samples = self._waiting.pop(owner)
                if owner not in self._streams:
                    rank = Rank(self._owners.index(owner), 0, len(self._owners))
                    self._streams[owner] = _OwnerStream(self._backend, self.folder, rank, samples, self._warn)
                self._streams[owner].add(samples)

    def note_doubts(self) -> None:
        """Tell the user, and the recording, where the series may not be the ones that were meant."""
        for stream in list(self._streams.values())[:1]:
            for doubt in sorted(set(self.reader.doubts()) - self._noted):
                self._noted.add(doubt)
                stream.event_log.incident("selection", doubt, warn=True)

    def close(self) -> None:
        self.note_doubts()
        saved = [stream.close() for stream in self._streams.values()]
        if not all(saved):
            raise RecordingError(f"cannot write the recording in {self.folder}")


class _OwnerStream:
    """One pod's or node's stream, with a row for each update. Its clock is Unix time."""

    def __init__(self, backend: DCGMBackend, folder: Path, rank: Rank, first: list[ExporterUpdate], warn: Warn) -> None:
        self._origin = self._written_until = first[0].unix_time
        self._period_s = max(float(f"{usual_period_s(sorted({sample.unix_time for sample in first})):.3g}"), 0.05)
        settings = replace(
            backend.settings,
            backend=backend.man_type,
            probing_interval=self._period_s,
            warmup_time=_GRID_SLACK * self._period_s,
            log_interval=None,
        )
        host = f"{first[0].place.node}/{first[0].place.pod}"  # Never this machine's name: no process here is the job.
        start = Start(
            "measurement", JobIdentity(folder.name), rank, self._origin, host, os.getpid(), rank.strategy, settings
        )
        self._writer = StreamWriter(StreamFiles(rank_folder(folder, rank.global_rank), new_id()), warn)
        self.event_log = EventLog(self._writer, warn)
        self.event_log.begin(start, origin=0.0)
        self.event_log.backend(backend)
        self.event_log.log(Tags({"host": host}))
        self._histories, self._rows = DCGMHistories(self.event_log), RowMaker(self._origin, [])

    def add(self, samples: list[ExporterUpdate]) -> None:
        for at, together in groupby(samples, lambda sample: sample.unix_time):
            if at - self._written_until > 3 * self._period_s:
                self._write_row(at - self._period_s)  # An empty one, which is how a gap shows.
            self._histories.add(list(together), clock_offset_s=0.0, now=at)
            if at > self._written_until:
                self._write_row(at)

    def close(self) -> bool:
        span = f"{_utc(self._origin)} to {_utc(self._written_until)} UTC"
        self.event_log.incident("span", f"fetched from Prometheus; the figures cover the updates from {span}")
        self._write_row(self._written_until + 1e-3, Flag.FINAL)
        self._writer.end("returned", self._written_until - self._origin)
        return self._writer.close() == self._writer.files and self._writer.samples.is_written

    def _write_row(self, end: float, flags: Flag = Flag.NONE) -> None:
        start_s, end_s = self._written_until - self._origin, end - self._origin
        rows = self._rows.make(self._histories.histories, _NO_HOST, start_s, end_s, NO_PHASE, flags)
        self._writer.interval(rows)
        self._written_until = end


def _utc(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, timezone.utc).strftime("%Y-%m-%d %H:%M:%S")
