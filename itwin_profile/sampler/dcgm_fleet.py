"""The GPUs that this rank uses, as Prometheus has them. No fault of the server ends the sampling."""

import threading
import time
from pathlib import Path

from itwin_profile.backends.dcgm import STALE_AFTER_S, DCGMBackend
from itwin_profile.backends.dcgm_feed import DCGMFeed, Sample
from itwin_profile.backends.dcgm_labels import this_pod
from itwin_profile.errors import ProfileError
from itwin_profile.messages import Assignment, TorchDevice
from itwin_profile.recording.reader import read_streams
from itwin_profile.redaction import describe
from itwin_profile.sampler.dcgm_panel import DCGMPanel
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.diary import Diary

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.25, 5.0
_POLLS_PER_UPDATE = 6
_FIRST_ANSWER_WAIT_S = 1.0  # Prometheus keeps the history, so a slow first answer loses nothing.
_LAST_ANSWER_WAIT_S = 1.0


class DCGMFleet:
    """A single rank measures all the selected GPUs. One of several measures its own among them."""

    is_simulated = False
    driver_silent_s = 0.0  # A new sampler would not cure a silent server.

    def __init__(self, assignment: Assignment, diary: Diary, resume: dict[int, EnergyTotals]) -> None:
        self.is_ready = threading.Event()
        self._assignment, self._diary = assignment, diary
        self._clock_offset_s = time.time() - time.monotonic()
        # From before the call, to learn the exporter's period and which value is a repeat.
        self._since = min([time.monotonic(), *(each.at for each in resume.values())]) - STALE_AFTER_S
        self._lock = threading.Lock()
        delay_s = 2 * max(assignment.settings.probing_interval, _SHORTEST_POLL_S) + 1
        self._panel = DCGMPanel(diary, delay_s, _recorded_gpus(assignment, resume) if assignment.resumes else None)
        self._latest: dict[str, Sample] = {}
        self._torch_uuids: set[str] = set()
        self._problem: str | None = None
        self._said: set[str] = set()
        self._stopping = threading.Event()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="itwin-profile-fleet", daemon=True)
        if assignment.read_gpus:
            self._thread.start()
        impatience = threading.Timer(_FIRST_ANSWER_WAIT_S if assignment.read_gpus else 0, self.is_ready.set)
        impatience.daemon = True
        impatience.start()

    @property
    def histories(self) -> list[DeviceHistory]:
        with self._lock:
            return self._panel.histories

    def follow_torch(self, torch_devices: list[TorchDevice]) -> None:
        self._torch_uuids |= {_bare(device.uuid) for device in torch_devices if device.uuid}

    def begin(self, at: float) -> None:
        """Prometheus keeps the history, so the start of the call needs no reading of its own."""

    def finalize(self, at: float) -> None:
        """Asks once more, for the updates since the last poll."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_ANSWER_WAIT_S)
        with self._lock:
            self._is_stopped = True

    def _run(self) -> None:
        feed, is_last = None, False
        while True:
            try:
                feed = feed or self._open()
                feed = self._poll(feed)
            except Exception as error:
                self._report(str(error) if isinstance(error, ProfileError) else describe(error), is_down=True)
            self.is_ready.set()
            if is_last:
                return
            is_last = self._stopping.wait(self._poll_period_s())

    def _open(self) -> DCGMFeed:
        self._backend = DCGMBackend(self._assignment.settings)
        self._diary.backend(self._backend)
        return self._backend.feed(self._since + self._clock_offset_s)

    def _poll(self, feed: DCGMFeed) -> DCGMFeed:
        """Returns the feed to go on with."""
        for page in feed.pages(time.time()):
            known = set(self._latest)
            self._latest.update({sample.place.uuid: sample for sample in page})
            own = self._own_uuids()
            with self._lock:
                if self._is_stopped:
                    return feed
                for uuid in (self._panel.uuids & self._latest.keys()) - own:
                    self._panel.drop(uuid)
                if (own & known) - self._panel.uuids:  # A guess was wrong: read the right GPU from the start.
                    self._latest.clear()
                    return self._backend.feed(self._since + self._clock_offset_s)
                samples = [sample for sample in page if sample.place.uuid in own]
                self._panel.add(samples, self._clock_offset_s, time.monotonic())
        for doubt in set(feed.doubts()) - self._said:
            self._said.add(doubt)
            self._diary.incident("selection", doubt, warn=True)
        is_stale = self._panel.silent(time.monotonic())
        stale = "the exporter's values have stopped changing, or Prometheus no longer scrapes it" if is_stale else None
        self._report(feed.no_match() or stale, is_down=False)
        return feed

    def _own_uuids(self) -> set[str]:
        rank, places = self._assignment.rank, sorted(sample.place for sample in self._latest.values())
        if rank.world_size == 1 or not places:
            return set(self._latest)
        if used := {uuid for uuid in self._latest if _bare(uuid) in self._torch_uuids}:
            return used
        if in_this_pod := [place for place in places if place.pod == this_pod()]:
            return {in_this_pod[rank.local_rank % len(in_this_pod)].uuid}
        return {places[rank.global_rank % len(places)].uuid}

    def _poll_period_s(self) -> float:
        """As often as rows are written, unless the exporter is known to be far slower."""
        period_s = max(self._assignment.settings.probing_interval, self._panel.known_period_s / _POLLS_PER_UPDATE)
        return min(max(period_s, _SHORTEST_POLL_S), _LONGEST_POLL_S)

    def _report(self, problem: str | None, is_down: bool) -> None:
        if problem == self._problem or self._is_stopped:
            return
        self._problem = problem
        self._diary.event("source", problem=problem, is_down=is_down)  # The dashboard shows the last of these.
        if problem:
            self._diary.incident("source", problem)
            self._diary.warn(f"{problem}; sampling goes on")


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def _recorded_gpus(
    assignment: Assignment, resume: dict[int, EnergyTotals]
) -> dict[str, tuple[int, EnergyTotals | None]]:
    """The numbers that the dead sampler gave its GPUs, and where it left each one's account."""
    streams = read_streams(Path(assignment.settings.savedir, assignment.job.job_id), assignment.rank.global_rank)
    return {
        event["uuid"]: (event["number"], resume.get(event["number"]))
        for stream in streams
        if stream.files.stream_id == assignment.call_id
        for event in stream.events("device")
    }
